"""PyTorch's and CuPy's streams, graphs and allocators."""

import gc
import os
import time
from typing import Any

import pytest
import torch

import tidegate
from kernel_support import CRATE, python

pytestmark = pytest.mark.gpu
LONG = 200_000_000  # Cycles.


def test_a_launch_goes_on_pytorchs_current_stream_and_waits_for_nothing(kernels: Any) -> None:
    x, y, stream = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.Stream()
    kernels.copy_late[1, 4](0, x, y)
    assert (y.fill_(0) + 1).all()  # A kernel's first launch may wait for the device.
    with torch.cuda.stream(stream):
        x.fill_(7)
        kernels.copy_late[1, 4](LONG, x, y)
        assert (stream.query(), torch.cuda.default_stream().query()) == (False, True)
        assert (y + 1).tolist() == [8] * 4


@pytest.mark.parametrize("is_per_thread", [False, True])
def test_a_launch_goes_on_cupys_current_stream(kernels: Any, is_per_thread: bool) -> None:
    import cupy

    for _ in range(3):  # A new stream may have an old one's handle.
        with cupy.cuda.Stream.ptds if is_per_thread else cupy.cuda.Stream(non_blocking=True) as stream:
            x, y = cupy.full(4, 7, "float32"), cupy.zeros(4, "float32")
            kernels.copy_late[1, 4](LONG, x, y)
            assert not stream.done
            assert (y + 1).tolist() == [8] * 4


GRAPH = f"""
import gc, tidegate, torch
kernels = tidegate.load({str(CRATE)!r})
x, y = torch.zeros(100_000, device="cuda"), torch.zeros(100_000, device="cuda")
a, c = (torch.zeros(64, 64, dtype=torch.bfloat16, device="cuda") for _ in range(2))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):  # Nothing has been loaded yet.
    kernels.saxpy[400, 256](2.0, x, y)
    tidegate.operator(kernels.saxpy)[400, 256](1.0, x, y)
    kernels.tensor_cores[1, 256, 25 << 10](a, a, c)
    tidegate.ops.sort(y)
    total = tidegate.ops.reduce(y, "max")
del kernels
gc.collect()
assert not y.any()
for step in range(1, 4):
    x.copy_(torch.randperm(100_000)), y.zero_(), a.fill_(step)
    others = [torch.full((size,), -1, device="cuda") for size in (1000, 100_000, 1_000_000)]
    graph.replay()
    assert y.tolist() == list(range(0, 300_000, 3)) and total.item() == 299_997 and (c == 64 * step**2).all()
    assert all((other == -1).all() for other in others)
"""


@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync", "ours"])
def test_pytorchs_graph_captures_kernels_and_operations_on_any_allocator(allocator: str) -> None:
    if allocator == "ours":
        outcome = python("-c", f"import tidegate; tidegate.install()\n{GRAPH}")
    else:
        outcome = python("-c", GRAPH, env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert outcome.returncode == 0, outcome.stderr


def test_cupys_graph_keeps_an_operations_scratch_for_as_long_as_it_lives(kernels: Any) -> None:
    import cupy

    pool, count = cupy.get_default_memory_pool(), 1 << 20
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.zeros(count, "float32"), cupy.zeros(count, "float32")
        before = pool.used_bytes()
        stream.begin_capture()
        kernels.saxpy[count // 256, 256](1.0, x, y)
        tidegate.ops.sort(y)
        graph = stream.end_capture()
        assert pool.used_bytes() > before + y.nbytes

        x[...] = cupy.arange(count)[::-1]
        graph.launch()
        assert (y == cupy.arange(count)).all()
        del graph
        gc.collect()
        deadline = time.monotonic() + 30
        while pool.used_bytes() > before:
            assert time.monotonic() < deadline
            time.sleep(0.001)


SHARED = """
import cupy, tidegate, torch
GIB = 2**30
tidegate.install(limit=3 * GIB)
tidegate.share_with_cupy()
for _ in range(3):
    ours = cupy.ones(2 * GIB, "uint8")
    assert tidegate.stats().live_bytes >= 2 * GIB and int(ours[-1]) == 1
    try:
        cupy.empty(2 * GIB, "uint8")
        raise SystemExit("the limit does not hold")
    except cupy.cuda.memory.OutOfMemoryError:
        del ours
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.ones(2 * GIB, dtype=torch.uint8, device="cuda")[-1].item() == 1
assert tidegate.stats().peak_held_bytes <= 3 * GIB and cupy.get_default_memory_pool().total_bytes() == 0

with cupy.cuda.Stream(non_blocking=True) as stream:
    x = cupy.ones(2**24, "float32")
    (x + x) * x
    stream.begin_capture()
    y = (x + x) * x
    graph = stream.end_capture()
    torch.cuda.empty_cache()
    other = cupy.zeros(2**24, "float32")
    graph.launch()
    assert (y == 2).all() and not other.any()
"""


def test_cupy_and_pytorch_take_turns_in_a_pool_that_holds_only_one() -> None:
    outcome = python("-c", SHARED)
    assert (outcome.returncode, outcome.stderr) == (0, "")
