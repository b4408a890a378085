"""What a freed block waits for, and what nothing waits for."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import GIB, MIB, block, cuda, external_stream, is_mapped, limit, overlap, stalled, torch


def test_a_recorded_block_is_active_and_withheld_until_its_stream_has_finished() -> None:
    side, source = torch.cuda.Stream(), block(8 * MIB)
    start = source.data_ptr()
    with stalled(side):
        source[MIB:].record_stream(side)
        del source
        newcomer = block(8 * MIB)
        assert not overlap(start, 8 * MIB, newcomer)
        assert torch.cuda.memory_stats()["active_bytes.all.current"] == 16 * MIB
        states = [part["state"] for segment in torch.cuda.memory_snapshot() for part in segment["blocks"]]
        assert sorted(states) == ["active_allocated", "active_pending_free"]
    assert block(8 * MIB).data_ptr() == start
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == 8 * MIB


def test_nothing_waits_for_a_stream_that_has_no_freed_memory() -> None:
    limit(GIB)
    collective, side = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(collective):
        kept = block(MIB)
    with stalled(collective):
        with torch.cuda.stream(side):
            block(768 * MIB).record_stream(torch.cuda.default_stream())
        block(900 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(GIB)
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            block(8 * MIB)
        del pool
        torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), cuda.stand_in_device_waits(), kept.numel()) == (2 * MIB, 0, MIB)


@pytest.mark.parametrize("is_default", [True, False])
def test_a_side_streams_block_that_the_main_one_may_use_serves_only_its_own_stream(is_default: bool) -> None:
    main = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    side, third, size = torch.cuda.Stream(), torch.cuda.Stream(), 64 * MIB

    def made_on(stream: torch.cuda.Stream) -> torch.Tensor:
        with torch.cuda.stream(stream):
            return block(size)

    with ThreadPoolExecutor() as threads:
        with stalled(main), torch.cuda.stream(main):
            start = made_on(side).data_ptr()
            with torch.cuda.stream(side):
                assert block(size).data_ptr() == start
            other = made_on(third)
            assert not overlap(start, size, other)

            def empty_cache() -> None:
                with torch.cuda.stream(third):
                    torch.cuda.empty_cache()

            emptying = threads.submit(empty_cache)
            with pytest.raises(TimeoutError):
                emptying.result(timeout=0.5)
            assert is_mapped(start)
        emptying.result()
    assert not is_mapped(start)


def test_another_librarys_stream_needs_no_event_behind_the_whole_device() -> None:
    limit(GIB)
    theirs = external_stream()
    with stalled(torch.cuda.Stream()):
        for _ in range(10):
            block(768 * MIB).record_stream(theirs)
            with torch.cuda.stream(theirs):
                block(768 * MIB)
        torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), cuda.stand_in_device_waits()) == (0, 0)


def test_a_block_that_outlives_another_librarys_stream_waits_for_the_whole_device() -> None:
    theirs = external_stream()
    with stalled(theirs):
        with torch.cuda.stream(theirs):
            kept = block(8 * MIB)
        start = kept.data_ptr()
        del kept
        assert not overlap(start, 8 * MIB, block(8 * MIB))
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), cuda.stand_in_device_waits() > 0) == (0, True)


def test_a_capture_that_pytorch_does_not_know_of_causes_refusals_and_no_hang() -> None:
    limit(GIB)
    side, theirs = torch.cuda.Stream(), external_stream()
    with torch.cuda.stream(side):
        block(768 * MIB)
    for stream in (side, theirs):
        cuda.cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), 2)
    with pytest.raises(torch.OutOfMemoryError):
        block(900 * MIB)
    with torch.cuda.stream(theirs), pytest.raises(RuntimeError, match="another library is capturing"):
        block(1)
