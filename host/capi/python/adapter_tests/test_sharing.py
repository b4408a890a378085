"""Other processes and other cards."""

import ctypes
import os
import pickle
import resource
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import pytest

import tidegate
from support import (
    GIB,
    MIB,
    block,
    cuda,
    filled,
    in_child,
    is_mapped,
    limit,
    note_free,
    queue_job,
    stalled,
    torch,
    values,
)

bare = pytest.mark.without_tidegate


def other_process(work: Callable[[Connection], Any]) -> tuple[Connection, int]:
    """A process that uses tidegate and sends back what `work` returns, and its id."""
    ours, theirs = torch.multiprocessing.Pipe()

    def serve() -> None:
        tidegate.install()
        theirs.send(work(theirs))

    process = torch.multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    process.start()
    theirs.close()
    return ours, process.pid


def receiver(work: Callable[[Connection], Any]) -> Connection:
    """As `other_process`. This one then uses tidegate too."""
    pipe, _ = other_process(work)
    tidegate.install()
    return pipe


def soon(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.01)


def become_ordinary_user(test_process: int) -> None:
    """Root may have any number of descriptors in flight, so it becomes a user that only this test has."""
    if os.geteuid() == 0:
        os.setuid(30_000 + test_process % 30_000)


def pickled(tensor: torch.Tensor) -> bytes:
    return bytes(ForkingPickler.dumps(tensor))


def marked(size: int) -> torch.Tensor:
    """Its first bytes are 1, and its last 2."""
    tensor = block(size)
    tensor[:50].copy_(filled(50, 1))
    tensor[-50:].copy_(filled(50, 2))
    return tensor


def marks(tensor: torch.Tensor) -> list[int]:
    return values(tensor[:50]) + values(tensor[-50:])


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
        queue_job(side)
        note_free(tensor)
        del tensor
        soon(lambda: not is_mapped(start))
        return bool(cuda.stand_in_early_unmaps() == 0)

    pipe = receiver(drop_early)
    pipe.send(block(MIB))
    assert pipe.recv()


@bare
def test_a_tensor_from_a_process_that_has_gone_is_refused_with_the_cause() -> None:
    def receive() -> None:
        with pytest.raises(RuntimeError, match="must keep running"):
            pickle.loads(stale)

    stale = in_child(lambda: pickled(block(100)), with_tidegate=True)
    in_child(receive, with_tidegate=False)
    in_child(receive, with_tidegate=True)


@bare
def test_a_child_that_the_sender_forked_does_not_hide_its_end() -> None:
    ours, theirs = torch.multiprocessing.Pipe()

    def send_and_fork() -> bytes:
        sent = pickled(block(100))
        if os.fork() == 0:
            ours.close()
            theirs.poll(None)
            os._exit(0)
        return sent

    stale = in_child(send_and_fork, with_tidegate=True)
    tidegate.install()
    with pytest.raises(RuntimeError, match="must keep running"):
        pickle.loads(stale)
    ours.send("end")


@bare
@pytest.mark.skipif(os.system("unshare --net true 2>/dev/null") != 0, reason="it needs the right to make a namespace")
def test_a_tensor_from_another_network_namespace_is_refused_with_the_cause() -> None:
    def read_elsewhere(pipe: Connection) -> str:
        sent, new_network = pipe.recv_bytes(), 0x40000000
        assert ctypes.CDLL(None).unshare(new_network) == 0
        with pytest.raises(RuntimeError) as refusal:
            pickle.loads(sent)
        return str(refusal.value)

    pipe = receiver(read_elsewhere)
    pipe.send(block(100))
    assert "another network namespace" in pipe.recv()


@bare
def test_an_ordinary_user_with_few_descriptors_sends_a_large_tensor_to_many_at_once() -> None:
    def read(pipe: Connection) -> list[int]:
        marks(marked(100))
        become_ordinary_user(os.getppid())
        pipe.send("ready")
        return marks(pipe.recv())

    pipes = [other_process(read)[0] for _ in range(24)]
    tidegate.install()
    marks(marked(100))
    # The stand-in keeps a descriptor for each page, as the driver does not. Those get numbers above the limit.
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(32)]
    tensor = marked(GIB)
    for descriptor in spare:
        os.close(descriptor)
    become_ordinary_user(os.getpid())
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare[-1], spare[-1]))

    sent = [pickled(tensor) for _ in pipes]
    assert all(pipe.recv() == "ready" for pipe in pipes)
    for pipe, each in zip(pipes, sent, strict=True):
        pipe.send_bytes(each)
    assert all(pipe.recv() == [1, 2] for pipe in pipes)


@bare
def test_a_receiver_that_stops_halfway_is_hung_up_on_and_gets_the_rest_when_it_goes_on() -> None:
    def send(pipe: Connection) -> None:
        pipe.send(marked(GIB))
        pipe.recv()

    def stop(process: int) -> None:
        os.kill(process, signal.SIGSTOP)
        os.waitpid(process, os.WUNTRACED)

    (from_sender, sender), (pipe, reader) = other_process(send), other_process(lambda pipe: marks(pipe.recv()))
    sent = from_sender.recv_bytes()
    server = int.from_bytes(sent.partition(b"tidegat1")[2][:8], "little")

    def connections() -> int:
        return Path("/proc/net/unix").read_text().count(f"tidegate-pages-{server:016x}") - 1

    stop(sender)
    pipe.send_bytes(sent)
    soon(lambda: connections() == 1)
    stop(reader)
    os.kill(sender, signal.SIGCONT)
    soon(lambda: connections() == 0)
    os.kill(reader, signal.SIGCONT)
    assert pipe.recv() == [1, 2]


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
