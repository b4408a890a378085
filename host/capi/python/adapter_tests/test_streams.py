"""What a freed block waits for, and what nothing waits for."""

import contextlib

import pytest

from support import (
    CARD,
    GIB,
    MIB,
    block,
    cuda,
    ends_while_stalled,
    external_stream,
    handle,
    limit,
    made_on,
    note_free,
    overlap,
    queue_job,
    stalled,
    torch,
)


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


def test_a_warm_step_waits_for_no_stream_and_with_room_to_spare_nor_does_a_cold_one() -> None:
    collective, streams = torch.cuda.Stream(), [torch.cuda.default_stream(), torch.cuda.Stream(), external_stream()]

    def step() -> None:
        for number, stream in enumerate(streams):
            kept = [made_on(stream, size) for size in (100, (number + 1) * 100 * MIB, 3 * MIB)]
            kept[2].record_stream(streams[number - 1])

    with stalled(collective):
        for _ in range(3):
            step()
        before = torch.cuda.memory_reserved(), cuda.stand_in_device_waits()
        for _ in range(100):
            step()
        assert (torch.cuda.memory_reserved(), cuda.stand_in_device_waits()) == before


@pytest.mark.parametrize("gives_back", ["empty_cache", "no room", "a pool goes"])
def test_giving_memory_back_waits_for_a_stream_that_never_allocated(gives_back: str) -> None:
    limit(GIB)
    pools = [torch.cuda.MemPool()]
    with torch.cuda.use_mem_pool(pools[0]) if gives_back == "a pool goes" else contextlib.nullcontext():
        kept = block(768 * MIB)
    job = queue_job(external_stream())
    note_free(kept)
    del kept
    calls = {
        "empty_cache": torch.cuda.empty_cache,
        "no room": lambda: made_on(torch.cuda.Stream(), 768 * MIB),
        "a pool goes": pools.clear,
    }
    calls[gives_back]()
    assert (cuda.stand_in_is_finished(job), cuda.stand_in_early_unmaps()) == (True, 0)
    assert torch.cuda.memory_reserved() == (768 * MIB if gives_back == "no room" else 0)


def test_with_no_limit_memory_still_goes_from_stream_to_stream_once_the_device_has_finished() -> None:
    for _ in range(30):
        made_on(torch.cuda.Stream(), 100 * MIB)
    assert torch.cuda.max_memory_reserved() <= 200 * MIB


def test_a_stream_that_gets_a_destroyed_ones_handle_does_not_get_its_blocks() -> None:
    theirs, reader = external_stream(), torch.cuda.Stream()
    early, late = made_on(theirs, 8 * MIB), made_on(theirs, 8 * MIB)
    starts = [early.data_ptr(), late.data_ptr()]
    with stalled(theirs):
        del early
        cuda.stand_in_replace_stream(handle(theirs))
        kept = [made_on(theirs, 8 * MIB)]
        assert not overlap(starts[0], 8 * MIB, kept[0])
    # Enough come and go for the first to have been forgotten.
    for _ in range(40):
        cuda.stand_in_replace_stream(handle(theirs))
        made_on(theirs, 1)
    with stalled(reader):
        del late
        kept += [made_on(stream, 8 * MIB) for stream in (theirs, *(external_stream() for _ in range(40)))]
        assert not any(overlap(starts[1], 8 * MIB, tensor) for tensor in kept)


def test_a_block_that_is_recorded_in_a_green_context_waits_for_that_contexts_default_stream() -> None:
    side = torch.cuda.Stream()
    kept = made_on(side, 8 * MIB)
    start = kept.data_ptr()
    cuda.stand_in_enter_green_context(True)
    with stalled(torch.cuda.default_stream()):
        kept.record_stream(torch.cuda.default_stream())
        del kept
        cuda.stand_in_enter_green_context(False)
        assert not overlap(start, 8 * MIB, made_on(side, 8 * MIB))


@pytest.mark.parametrize("most", [GIB, CARD])
def test_a_recorded_block_does_not_wait_for_work_that_was_queued_after_its_free(most: int) -> None:
    limit(most)
    side, first = torch.cuda.Stream(), block(600 * MIB)
    first.record_stream(side)
    del first
    assert ends_while_stalled(side, lambda: block(600 * MIB))
    assert torch.cuda.memory_reserved() == 600 * MIB
