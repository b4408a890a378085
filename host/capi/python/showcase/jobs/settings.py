"""PyTorch's settings for its allocator."""

from collections.abc import Iterator
from typing import Any

import torch

from jobs import GPU, MIB, digest


def honoured() -> Iterator[dict[str, Any]]:
    """Reuse of recorded blocks within a capture, and then no caching."""
    torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:True")
    total, side, graph = torch.zeros(8 * MIB, device=GPU), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(50):
            temporary = total + step
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                total.add_(temporary, alpha=0.01)
            temporary.record_stream(side)
            del temporary
            torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    held = sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(graph.pool()))

    torch.cuda.caching_allocator_enable(False)
    before = torch.cuda.memory_allocated()
    doubled = total * 2
    yield {
        "reuses": held <= 2 * total.nbytes,
        "uncached": torch.cuda.memory_allocated() == before,
        "digest": digest(total, doubled),
    }
