"""Tensors that go back to their addresses, in the same process or in a later one."""

import contextlib
import os
import random
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import pytest

import tidegate
from support import (
    GIB,
    MIB,
    block,
    cuda,
    custom_allocator,
    filled,
    in_child,
    limit,
    made_on,
    memory_of,
    note_free,
    on_both,
    queue_job,
    since,
    stalled,
    torch,
    values,
)
from test_sharing import receiver
from test_sleep import figures

pytestmark = since("2.13", "_resize_with_addr_")
restores = since("2.16", "_restore_expandable_segments")
bare = pytest.mark.without_tidegate

SIZES = [100, 700_000, 3 * MIB + 1, 5 * MIB + 1, 70 * MIB]

Segments = list[dict[str, Any]]


def block_at(start: int, size: int) -> torch.Tensor:
    storage = block(0).untyped_storage()
    storage._resize_with_addr_(size, start)
    assert storage.data_ptr() == start
    return block(0).set_(storage)


def is_free(start: int, size: int) -> bool:
    try:
        block_at(start, size)
    except RuntimeError as error:
        if "exact address" not in str(error) and "aligned" not in str(error):
            raise
        return False
    return True


def written(tensor: torch.Tensor, value: int) -> torch.Tensor:
    return tensor.copy_(torch.full(tensor.shape, value, dtype=torch.uint8))


def inside(pool: Any) -> contextlib.AbstractContextManager[None]:
    return torch.cuda.use_mem_pool(pool) if pool else contextlib.nullcontext()


@bare
@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("size", [8192, 40 * MIB])
def test_only_free_addresses_can_be_had_as_on_pytorchs_own_allocator(size: int, is_pooled: bool) -> None:
    def program() -> list[object]:
        with inside(torch.cuda.MemPool() if is_pooled else None):
            start, quarter = block(size).data_ptr(), size // 4
            middle = written(block_at(start + quarter + 512, quarter), 7)
            places = [(start, quarter), (start, size), (middle.data_ptr(), quarter), (start + 3 * quarter, quarter)]
            seen = [is_free(*place) for place in [*places, (start + 256, quarter // 2), (512, quarter)]]
            seen += [values(middle), torch.cuda.memory_allocated()]
            del middle
            return [*seen, is_free(start, size)]

    ours, theirs = on_both(program)
    assert ours == theirs == [True, False, False, True, False, False, [7], size // 4, True]


@bare
def test_a_pools_addresses_serve_only_that_pool_and_its_stream() -> None:
    def program() -> list[bool]:
        pool, size = torch.cuda.MemPool(), 20 * MIB
        with torch.cuda.use_mem_pool(pool):
            pooled = block(size).data_ptr()
        shared = block(size).data_ptr()
        seen = [is_free(pooled, size)]
        with torch.cuda.use_mem_pool(pool):
            with torch.cuda.stream(torch.cuda.Stream()):
                seen.append(is_free(pooled, size))
            return [*seen, is_free(shared, size), is_free(pooled, size)]

    ours, theirs = on_both(program)
    assert ours == theirs == [False, False, False, True]


@bare
def test_a_later_graph_takes_back_what_an_earlier_one_writes() -> None:
    def program() -> list[int]:
        source, first, second = filled(3 * MIB, 1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(first):
            gradient = source.clone()
        start = gradient.data_ptr()
        gradient.untyped_storage().resize_(0)
        with torch.cuda.graph(second, pool=first.pool()):
            gradient.untyped_storage()._resize_with_addr_(source.nbytes, start)
            result = gradient.clone()
        written(source, 2)
        first.replay()
        second.replay()
        return values(result)

    assert on_both(program) == [[2], [2]]


def test_a_pools_addresses_wait_for_their_recorded_streams() -> None:
    side = torch.cuda.Stream()
    with inside(torch.cuda.MemPool()):
        with stalled(side):
            (first := block(4 * MIB)).record_stream(side)
            start = first.data_ptr()
            del first
            assert not is_free(start, 4 * MIB)
        assert is_free(start, 4 * MIB)


def test_another_streams_addresses_are_had_only_after_its_work() -> None:
    first = made_on(side := torch.cuda.Stream(), 40 * MIB)
    start, job = first.data_ptr(), queue_job(side)
    note_free(first)
    del first
    assert values(written(block_at(start + MIB, 3 * MIB), 1)) == [1]
    assert (cuda.stand_in_is_finished(job), cuda.stand_in_early_unmaps()) == (True, 0)


@pytest.mark.parametrize("size", [100, 40 * MIB])
def test_addresses_whose_pages_have_gone_get_new_ones_within_the_limit(size: int) -> None:
    start = block(size).data_ptr()
    torch.cuda.empty_cache()
    limit(MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block_at(start, size)
    limit(GIB)
    assert values(written(block_at(start, size), 1)) == [1]


def test_a_stitched_tensor_goes_back_to_its_address() -> None:
    limit(200 * MIB)
    _kept = [block(40 * MIB) for _ in range(5)][1::2]
    stitched = block(120 * MIB)
    start, parts = stitched.data_ptr(), memory_of(stitched)
    del stitched
    assert len(parts) > 1
    assert not is_free(start + 2 * MIB, 40 * MIB)
    assert memory_of(block_at(start, 120 * MIB)) == parts


def test_a_random_program_that_takes_addresses_back_keeps_its_tensors_and_its_figures() -> None:
    limit(256 * MIB)
    chance, live, freed, placed = random.Random(3), {}, [], 0
    for step in range(1000):
        while sum(tensor.nbytes for tensor in live) > 100 * MIB or (live and chance.random() < 0.45):
            tensor = chance.choice(list(live))
            assert values(tensor) == [live.pop(tensor)]
            freed.append(tensor.data_ptr())
            del tensor
        size = int(2 ** chance.uniform(8, 24.5))
        start = chance.choice(freed) + 512 * chance.randrange(2) if freed and chance.random() < 0.5 else None
        if start and is_free(start, size):
            live[written(block_at(start, size), step % 256)], placed = step % 256, placed + 1
        else:
            live[filled(size, step % 256)] = step % 256
        if step % 100 == 0:
            torch.cuda.empty_cache()
            assert figures()[0] == sum(-(-tensor.nbytes // 512) * 512 for tensor in live)
    assert placed > 100


def test_in_a_group_only_a_pool_has_exact_addresses() -> None:
    with tidegate.group("a"):
        with pytest.raises(RuntimeError, match="group chooses its own addresses"):
            block_at(block(MIB).data_ptr(), MIB)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            start = block(MIB).data_ptr()
            assert is_free(start, MIB)
    with torch.cuda.use_mem_pool(pool):
        assert not is_free(start, MIB)


def test_no_address_can_be_had_while_caching_is_off() -> None:
    start = block(MIB).data_ptr()
    torch.cuda.caching_allocator_enable(False)
    with pytest.raises(RuntimeError, match="caching is off"):
        block_at(start, MIB)


def use_expandable_segments() -> None:
    os.environ.update(PYTORCH_ALLOC_CONF="expandable_segments:True", TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC="0")


def saved(*, with_tidegate: bool = True, within: Callable[[], Any] = contextlib.nullcontext) -> Segments:
    """The segments of a process that has ended. It had a tensor of each size in the cache, and one in a pool."""

    def program() -> Segments:
        cuda.stand_in_skip_addresses()
        use_expandable_segments()
        with within():
            kept = [block(size) for size in SIZES]
            with inside(torch.cuda.MemPool()):
                kept += [block(size) for size in SIZES]
                return torch.cuda.memory_snapshot()

    return in_child(program, with_tidegate=with_tidegate)


def live_blocks(segments: Segments) -> list[tuple[int, int]]:
    parts = (part for segment in segments for part in segment["blocks"] if part["state"] != "inactive")
    return sorted((part["address"], part["size"]) for part in parts)


def restore(segments: Segments, pool: Any = None) -> list[torch.Tensor]:
    torch.cuda.init()
    torch.cuda.memory._restore_expandable_segments(segments, pool.id if pool else (0, 0))
    with inside(pool):
        return [block_at(start, size) for start, size in live_blocks(segments)]


@restores
@bare
@pytest.mark.parametrize("is_pooled", [False, True])
def test_the_segments_of_pytorchs_own_allocator_are_restored_as_it_restores_them(is_pooled: bool) -> None:
    segments = saved(with_tidegate=False)

    def program() -> list[object]:
        use_expandable_segments()
        tensors = restore(segments, _pool := torch.cuda.MemPool() if is_pooled else None)
        contents = [values(it) for it in [written(tensor, value) for value, tensor in enumerate(tensors)]]
        now = torch.cuda.memory_snapshot()
        places = sorted((it["address"], it["total_size"], it["expandable_segment_base"]) for it in now)
        return [contents, live_blocks(now), places, {it["segment_pool_id"] for it in now}]

    ours, theirs = on_both(program)
    assert ours == theirs
    assert ours[:2] == [[[value] for value in range(2 * len(SIZES))], live_blocks(segments)]


@restores
@bare
@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("was_grouped", [False, True])
def test_its_own_segments_are_restored_in_a_later_process_and_then_given_back(
    is_pooled: bool, was_grouped: bool
) -> None:
    segments = saved(within=lambda: tidegate.group("a") if was_grouped else contextlib.nullcontext())
    tidegate.install()
    for _ in range(2):
        tensors = restore(segments, pool := torch.cuda.MemPool() if is_pooled else None)
        assert live_blocks(torch.cuda.memory_snapshot()) == live_blocks(segments)
        tensors = [written(tensor, value) for value, tensor in enumerate([*tensors, *map(block, SIZES)])]
        assert [values(tensor.to(1)) for tensor in tensors] == [[value] for value in range(3 * len(SIZES))]
        del tensors, pool
        torch.cuda.empty_cache()
        assert figures() == (0, 0)


@restores
@bare
def test_a_restored_tensor_can_be_sent() -> None:
    def read(pipe: Connection) -> list[int]:
        return values(pipe.recv())

    segments, pipe = saved(), receiver(read)
    pipe.send(written(restore(segments, _pool := torch.cuda.MemPool())[-1], 5))
    assert pipe.recv() == [5]


@restores
@bare
def test_segments_that_cannot_be_restored_are_refused_with_the_cause_and_can_be_tried_again() -> None:
    segments = saved()
    tidegate.install()
    pool, last = torch.cuda.MemPool(), max(segments, key=lambda segment: segment["total_size"])
    taken = id(pool) // (2 * MIB) * 2 * MIB
    for cause, change in [
        ("could not reserve", {"address": taken, "expandable_segment_base": taken}),
        ("not within its reservation", {"total_size": 2**62}),
        ("not whole pages", {"expandable_reservation_size": 1}),
        ("fabric", {"expandable_segment_handle_type": 2}),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            restore([{**last, **change}], pool)
    allocator = custom_allocator()
    with pytest.raises(RuntimeError, match="own allocator"):
        restore(segments, torch.cuda.MemPool(allocator))
    with pytest.raises(RuntimeError, match="outside it"), tidegate.group("a"):
        restore(segments, pool)
    limit(10 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        restore([last], pool)
    assert pool.snapshot() == []

    limit(GIB)
    _tensors = restore(segments, pool)
    with pytest.raises(RuntimeError, match="exact address"):
        restore(segments, pool)
    assert live_blocks(pool.snapshot()) == live_blocks(segments)
