"""`torch.cuda.MemPool`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import (
    CARD,
    GIB,
    MIB,
    block,
    cuda,
    custom_allocator,
    filled,
    limit,
    on_both,
    overlap,
    since,
    stalled,
    torch,
    values,
)


@pytest.mark.without_tidegate
def test_a_pool_counts_its_users_and_segments_as_on_pytorchs_own_allocator() -> None:
    def program() -> list[object]:
        allocator = custom_allocator()
        pool, seen = torch.cuda.MemPool(allocator), []
        with torch.cuda.use_mem_pool(pool):
            kept = [filled(MIB, number) for number in range(3)]
            seen += [pool.use_count(), [segment["total_size"] for segment in pool.snapshot()]]
        seen += [pool.use_count(), [values(tensor) for tensor in kept], torch.cuda.memory_reserved()]
        seen.append(cuda.stand_in_used(0))
        del kept, pool
        return [*seen, torch.cuda.memory_reserved(), cuda.stand_in_used(0)]

    ours, theirs = on_both(program)
    assert ours == theirs == [2, [2 * MIB] * 2, 1, [[0], [1], [2]], 4 * MIB, 4 * MIB, 0, 0]


def test_a_pool_takes_only_its_own_threads_requests_and_the_innermost_wins() -> None:
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(outer), ThreadPoolExecutor() as threads:
        kept = [block(2 * MIB), threads.submit(block, 4 * MIB).result()]
        with torch.cuda.use_mem_pool(inner):
            kept.append(block(8 * MIB))
    assert [[segment["allocated_size"] for segment in pool.snapshot()] for pool in (outer, inner)] == [
        [2 * MIB],
        [8 * MIB],
    ]


def test_a_pools_block_waits_for_its_recorded_streams_and_serves_only_its_own() -> None:
    pool, side = torch.cuda.MemPool(), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        with stalled(side):
            first = block(4 * MIB)
            start = first.data_ptr()
            first.record_stream(side)
            del first
            second = block(4 * MIB)
            assert not overlap(start, 4 * MIB, second)
        with torch.cuda.stream(side):
            assert not overlap(start, 4 * MIB, block(4 * MIB))
        assert block(4 * MIB).data_ptr() == start


@pytest.mark.parametrize("lends", [True, False])
def test_a_pool_lends_its_memory_at_the_limit_only_if_told_to(lends: bool) -> None:
    limit(GIB)
    pool = torch.cuda.MemPool(use_on_oom=lends)
    with torch.cuda.use_mem_pool(pool):
        start = block(768 * MIB).data_ptr()
    if lends:
        assert block(512 * MIB).data_ptr() == start
    else:
        with pytest.raises(torch.OutOfMemoryError):
            block(512 * MIB)


def test_a_pool_that_never_splits_gives_each_block_a_segment() -> None:
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        block(40 * MIB)
        kept = [block(4 * MIB), block(4 * MIB), block(1), block(1)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1] * len(kept)


def test_a_pools_own_allocator_may_refuse() -> None:
    pool = torch.cuda.MemPool(custom_allocator())
    with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError, match="own allocator"):
        block(2 * GIB)


def test_a_pool_serves_a_hundred_thousand_blocks() -> None:
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        kept = [block(512) for _ in range(100_000)][::2]
        kept += [block(512) for _ in range(50_000)]
    assert len({tensor.data_ptr() for tensor in kept}) == 100_000
    assert torch.cuda.memory_reserved() == 50 * MIB


def test_the_cache_gives_way_to_a_pools_own_allocator() -> None:
    block(CARD - 512 * MIB)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(custom_allocator())):
        kept = block(GIB)
    assert torch.cuda.memory_reserved() == pool.snapshot()[0]["total_size"] == kept.nbytes


def test_a_pool_that_goes_takes_no_more_of_the_cache_than_it_had() -> None:
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        block(64 * MIB)
    block(GIB)
    del pool
    assert torch.cuda.memory_reserved() == GIB


@since("2.13", "figures for each pool")
@pytest.mark.without_tidegate
def test_the_bytes_of_each_pool_are_counted_as_on_pytorchs_own_allocator() -> None:
    def program() -> list[object]:
        pools, seen = [torch.cuda.MemPool(), torch.cuda.MemPool(custom_allocator()), torch.cuda.MemPool()], []
        for pool, size in zip(pools, [20 * MIB, 40 * MIB], strict=False):
            with torch.cuda.use_mem_pool(pool):
                block(size), block(1)
        del pool
        block(60 * MIB)
        for step in (
            torch.cuda.empty_cache,
            lambda: pools.pop(0),
            torch.cuda.reset_peak_memory_stats,
            torch.cuda.reset_accumulated_memory_stats,
        ):
            step()
            seen.append(torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"])
        return seen

    ours, theirs = on_both(program)
    assert ours == theirs
    assert [pool["all"]["current"] for _, pool in sorted(ours[1].items())] == [0, 42 * MIB]
