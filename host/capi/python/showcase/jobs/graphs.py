"""CUDA graphs and private pools. Between replays, other tensors take whatever memory is on offer."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from jobs import GPU, MIB, be_deterministic, block, descend, digest, network
from jobs.frameworks import small_llama

WIDTH = 1024


def bystanders() -> list[torch.Tensor]:
    torch.cuda.empty_cache()
    return [block(size).fill_(255) for size in (512, 256 * 1024, 4 * MIB) for _ in range(16)]


def are_whole(tensors: list[torch.Tensor]) -> bool:
    return all(bool((tensor == 255).all()) for tensor in tensors)


def batches(count: int, rows: int = 256) -> Iterator[torch.Tensor]:
    return (torch.randn(rows, WIDTH, device=GPU) for _ in range(count))


def whole_step() -> Iterator[dict[str, Any]]:
    """A training step as one graph, and a second graph in the same pool."""
    be_deterministic()
    model, inputs, side = network(WIDTH), next(batches(1)), torch.cuda.Stream()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        descend(optimizer, model(inputs).square().mean())
    training, inference = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(training):
        loss = descend(optimizer, model(inputs).square().mean())
    with torch.cuda.graph(inference, pool=training.pool()), torch.no_grad():
        outputs = model(inputs)

    others, losses = bystanders(), []
    for batch in batches(10):
        inputs.copy_(batch)
        training.replay()
        losses.append(loss.clone())
        inference.replay()
    yield {"results": digest(*losses, outputs), "others are whole": are_whole(others)}


def graphed_callables() -> Iterator[dict[str, Any]]:
    be_deterministic()
    halves, samples = (network(WIDTH), network(WIDTH)), [(batch.requires_grad_(),) for batch in batches(2)]
    optimizer = torch.optim.SGD([parameter for half in halves for parameter in half.parameters()], lr=0.1)
    first, second = torch.cuda.make_graphed_callables(halves, tuple(samples))
    others = bystanders()
    losses = [descend(optimizer, second(first(batch.requires_grad_())).square().mean()) for batch in batches(10)]
    yield {"losses": digest(*losses), "others are whole": are_whole(others)}


def reduce_overhead() -> Iterator[dict[str, Any]]:
    """The path forks after a graph break, so the pool is put back to a checkpoint."""
    from torch._inductor import cudagraph_trees

    be_deterministic()
    model = network(WIDTH)

    @torch.compile(mode="reduce-overhead")
    def forward(inputs: torch.Tensor) -> torch.Tensor:
        hidden = model(inputs)
        return hidden.sin() if inputs.sum() > 0 else hidden.cos() * 2

    others, results = bystanders(), []
    with torch.no_grad():
        for step, batch in enumerate(batches(12)):
            results.append(forward(batch + (1 if step < 4 or step % 2 else -1)).clone())
    checkpoints = cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter
    yield {"results": digest(*results), "was put back": checkpoints > 0, "others are whole": are_whole(others)}


def static_cache() -> Iterator[dict[str, Any]]:
    """With a static cache, transformers compiles the decoding step and replays it as a graph."""
    model, prompt = small_llama().to(GPU), torch.arange(8, device=GPU)[None]
    torch.use_deterministic_algorithms(False)
    runs = [model.generate(prompt, max_new_tokens=12, do_sample=False, cache_implementation="static") for _ in range(2)]
    has_pool = any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())
    yield {"tokens": [tokens[0, 8:].tolist() for tokens in runs], "used a graph": has_pool}


def mem_pool() -> Iterator[dict[str, Any]]:
    be_deterministic()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        kept = torch.randn(16 * MIB, device=GPU).mul(2)
    others = bystanders()
    seen = {"kept": digest(kept), "in the pool": sum(segment["allocated_size"] for segment in pool.snapshot())}
    seen["others are whole"] = are_whole(others)
    del kept, pool, others
    torch.cuda.empty_cache()
    yield seen | {"held at the end": torch.cuda.memory_reserved()}


def beside_a_capture() -> Iterator[dict[str, Any]]:
    """Another thread grows the cache, on several streams, while this one captures."""
    numbers, graph, streams = (
        torch.zeros(1024, device=GPU),
        torch.cuda.CUDAGraph(),
        [torch.cuda.Stream() for _ in range(3)],
    )
    block(1).fill_(1)
    (numbers + 1).mul_(2)
    capturing = threading.Event()

    def churn() -> None:
        capturing.wait()
        for size in range(1, 40):
            with torch.cuda.stream(streams[size % 3]):
                block(size * 3 * MIB).fill_(1).record_stream(streams[size % 2])

    with ThreadPoolExecutor() as threads:
        churning = threads.submit(churn)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = numbers + 1
            capturing.set()
            churning.result()
            result.mul_(2)
    numbers.fill_(4)
    graph.replay()
    yield {"result": result.unique().tolist()}
