"""cuDNN's attention in bf16, through PyTorch, for the `attention` benchmark of tidegate-ops. Needs a GPU.

Each line of input is `SEQUENCES HEADS LENGTH HEAD CAUSAL REPEATS`. The answer is the seconds that one replay takes, of
a graph with so many repeats.
"""

import functools
import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


@functools.lru_cache(maxsize=1)
def prepare(request: str) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    *shape, causal, repeats = map(int, request.split())
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        F.scaled_dot_product_attention(q, k, v, is_causal=bool(causal))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(repeats):
                F.scaled_dot_product_attention(q, k, v, is_causal=bool(causal))
    return graph, [q, k, v]


for line in sys.stdin:
    graph, _ = prepare(line)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(400_000)  # The GPU is kept busy while the host queues, so that no gap is timed.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    print(start.elapsed_time(end) / 1e3, flush=True)
