"""Other processes and other cards."""

import os
import pickle
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import pytest

import tidegate
from support import GIB, MIB, block, cuda, filled, in_child, is_mapped, limit, stalled, torch, values

bare = pytest.mark.without_tidegate


def receiver(work: Callable[[Connection], Any]) -> Connection:
    """A process that sends back what `work` returns. Both it and this one then use tidegate."""
    ours, theirs = torch.multiprocessing.Pipe()

    def serve() -> None:
        tidegate.install()
        theirs.send(work(theirs))

    torch.multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
    theirs.close()
    tidegate.install()
    return ours


def soon(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.01)


@bare
@pytest.mark.parametrize("size", [100, 3 * GIB])
def test_a_tensor_that_is_sent_is_the_same_memory(size: int) -> None:
    def read_and_write(pipe: Connection) -> Any:
        first, second = pipe.recv()
        seen = values(first[-50:]), values(second[:50])
        first[:50].copy_(second[:50])
        return seen, torch.cuda.memory_reserved()

    pipe = receiver(read_and_write)
    _before, first, second = block(size // 7), block(size), filled(50, 2)
    first[-50:].copy_(filled(50, 1))
    pipe.send((first, second))
    assert pipe.recv() == (([1], [2]), 0)
    assert values(first[:50]) == [2]


@bare
def test_a_sender_at_its_limit_gets_back_what_has_been_dropped_and_no_page_is_stale() -> None:
    def read_each(pipe: Connection) -> None:
        for _ in range(8):
            tensor = pipe.recv()
            pipe.recv()
            seen = values(tensor[-100:])
            del tensor
            pipe.send(seen)

    pipe = receiver(read_each)
    limit(GIB)
    for number in range(8):
        tensor = block(600 * MIB)
        tensor[-100:].copy_(torch.full((100,), number, dtype=torch.uint8))
        pipe.send(tensor)
        del tensor
        torch.cuda.empty_cache()
        pipe.send("read it now")
        assert pipe.recv() == [number]


@bare
def test_what_both_sides_have_dropped_is_used_again_before_the_cache_grows() -> None:
    def drop_when_told(pipe: Connection) -> None:
        tensor = pipe.recv()
        pipe.recv()
        del tensor

    pipe = receiver(drop_when_told)
    pipe.send(block(256 * MIB))
    pipe.send("it is dropped here")
    pipe.recv()
    block(256 * MIB)
    assert torch.cuda.max_memory_reserved() == 256 * MIB


@bare
def test_received_pages_stay_until_every_stream_has_finished() -> None:
    def drop_early(pipe: Connection) -> bool:
        tensor, side = pipe.recv(), torch.cuda.Stream()
        start = tensor.data_ptr()
        with stalled(side):
            del tensor
            time.sleep(0.3)
            was_kept = is_mapped(start)
        soon(lambda: not is_mapped(start))
        return was_kept

    pipe = receiver(drop_early)
    pipe.send(block(MIB))
    assert pipe.recv()


@bare
def test_a_tensor_from_a_process_that_has_gone_is_refused_with_the_cause() -> None:
    def sent() -> bytes:
        return bytes(ForkingPickler.dumps(block(100)))

    def receive() -> None:
        with pytest.raises(RuntimeError, match="must keep running"):
            pickle.loads(stale)

    stale = in_child(sent, with_tidegate=True)
    in_child(receive, with_tidegate=False)
    in_child(receive, with_tidegate=True)


@pytest.mark.parametrize("has_peers", [True, False])
def test_copies_between_cards_reach_old_pages_and_new_ones(has_peers: bool) -> None:
    if not has_peers:
        os.environ["STAND_IN_NO_PEERS"] = "1"
    for size in (100, 5 * MIB, 50 * MIB):
        there = filled(size, 7).to(1)
        assert values(there.to(0)) == [7]
    assert torch.cuda.memory_allocated(1) == there.nbytes
    assert torch.cuda.memory_reserved(1) == cuda.stand_in_used(1)


def test_a_block_waits_for_a_stream_of_another_card() -> None:
    source, side = block(4 * MIB), torch.cuda.Stream(1)
    start = source.data_ptr()
    with stalled(side):
        source.record_stream(side)
        del source
        assert block(4 * MIB).data_ptr() != start


def test_a_forked_child_drops_its_tensors_and_pools_quietly() -> None:
    kept = [block(MIB), torch.cuda.MemPool()]
    assert in_child(kept.clear, with_tidegate=False) is None
