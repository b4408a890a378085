"""A capture that another library begins, and PyTorch knows nothing of."""

import contextlib
import ctypes
from collections.abc import Iterator

import pytest

from support import (
    GIB,
    MIB,
    block,
    cuda,
    external_stream,
    handle,
    install_hooks,
    limit,
    made_on,
    on_both,
    probe,
    since,
    torch,
)

RELAXED = 2

before_2_14 = pytest.mark.skipif(torch.__version__ >= "2.14", reason="PyTorch itself refuses this from 2.14")


@contextlib.contextmanager
def unspoiled_capture(stream: torch.cuda.Stream) -> Iterator[None]:
    cuda.cudaStreamBeginCapture(handle(stream), RELAXED)
    yield
    assert cuda.cudaStreamEndCapture(handle(stream), ctypes.byref(ctypes.c_void_p())) == 0


@pytest.mark.parametrize("captured", ["pytorch's", "a blocking one", "the one that allocates"])
def test_it_is_not_spoiled_by_growing_or_running_out(captured: str) -> None:
    limit(GIB)
    side, theirs = torch.cuda.Stream(), external_stream(is_blocking=captured == "a blocking one")
    made_on(side, 600 * MIB)
    allocating = theirs if captured == "the one that allocates" else torch.cuda.Stream()
    with unspoiled_capture(side if captured == "pytorch's" else theirs):
        assert made_on(allocating, 300 * MIB).numel() == 300 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            made_on(allocating, 900 * MIB)
    assert made_on(allocating, 900 * MIB).numel() == 900 * MIB


@pytest.mark.without_tidegate
def test_it_is_not_spoiled_by_growing_without_the_adapter() -> None:
    install_hooks()
    made_on(side := torch.cuda.Stream(), 100 * MIB)
    with unspoiled_capture(side):
        block(100 * MIB)


@pytest.mark.parametrize("is_pool_inside", [pytest.param(True, marks=before_2_14), False])
def test_it_is_not_spoiled_by_a_pool(is_pool_inside: bool) -> None:
    theirs, pool = external_stream(), torch.cuda.MemPool()
    block(100 * MIB)
    scopes = [unspoiled_capture(theirs), torch.cuda.use_mem_pool(pool)]
    outer, inner = scopes if is_pool_inside else scopes[::-1]
    with torch.cuda.stream(theirs), outer, inner:
        block(100 * MIB)


def test_it_is_not_spoiled_by_collecting_garbage() -> None:
    limit(GIB)
    torch._C._accelerator_setAllocatorSettings("garbage_collection_threshold:0.5")
    theirs, kept = external_stream(), [block(600 * MIB), block(1000)]
    block(1000)
    with unspoiled_capture(theirs):
        kept.append(made_on(theirs, 100 * MIB))


@since("2.13", "markCaptureBegin")
def test_one_that_is_marked_is_not_spoiled_although_nothing_else_tells_of_it() -> None:
    limit(GIB)
    made_on(torch.cuda.Stream(), 768 * MIB)
    with unspoiled_capture(external_stream()):
        probe().probe_mark_capture(True)
        with pytest.raises(torch.OutOfMemoryError):
            block(900 * MIB)
    probe().probe_mark_capture(False)
    assert block(900 * MIB).numel() == 900 * MIB


@since("2.16", "isCaptureContext")
@pytest.mark.without_tidegate
def test_only_the_stream_of_a_marked_capture_is_said_to_be_in_one() -> None:
    def program() -> list[int]:
        is_in_capture, theirs = probe().probe_is_in_capture, external_stream()
        seen = [is_in_capture()]
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            seen.append(is_in_capture())
            with torch.cuda.stream(theirs):
                seen.append(is_in_capture())
        with torch.cuda.stream(theirs), unspoiled_capture(theirs):
            return [*seen, is_in_capture()]

    ours, theirs = on_both(program)
    assert ours == theirs == [False, True, False, False]


def test_its_stream_gets_the_blocks_that_it_freed_before_it_and_in_it() -> None:
    limit(GIB)
    start = made_on(theirs := external_stream(), 600 * MIB).data_ptr()
    with unspoiled_capture(theirs):
        assert made_on(theirs, 600 * MIB).data_ptr() == start
    assert made_on(theirs, 600 * MIB).data_ptr() == start


def test_one_that_nothing_tells_of_causes_a_refusal_and_no_hang() -> None:
    limit(GIB)
    made_on(torch.cuda.Stream(), 768 * MIB)
    cuda.cudaStreamBeginCapture(handle(external_stream()), RELAXED)
    with pytest.raises(torch.OutOfMemoryError):
        block(900 * MIB)
