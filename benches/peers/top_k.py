"""`torch.topk` of normal `float32`s, for the `arrays` benchmark of tidegate-ops. Needs a GPU.

Each line of input is `ROWS LENGTH K REPEATS`. The answer is the seconds that one replay takes, of a graph with so many
repeats.
"""

import functools
import sys

import torch


@functools.lru_cache(maxsize=1)
def prepare(request: str) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    rows, length, k, repeats = map(int, request.split())
    items = torch.randn(rows, length, device="cuda")
    torch.topk(items, k)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(repeats):
            torch.topk(items, k)
    return graph, items


for line in sys.stdin:
    graph, _ = prepare(line)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(400_000)  # The GPU is kept busy while the host queues, so that no gap is timed.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    print(start.elapsed_time(end) / 1e3, flush=True)
