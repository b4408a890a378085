"""PyTorch's rule: a freed block serves only the stream that it was created on, until the device has got that far.

Each program also runs on PyTorch's own allocator, which shows that it is right there and that the checks are fair.
"""

import dataclasses
import itertools
import random
from collections.abc import Callable

import pytest

from support import (
    GIB,
    INSTALLERS,
    MIB,
    PAGE,
    cuda,
    external_stream,
    handle,
    limit,
    made_on,
    memory_of,
    note_free,
    queue_job,
    torch,
)

pytestmark = pytest.mark.without_tidegate

BOTH = (False, True)
STREAMS: dict[str, Callable[[], torch.cuda.Stream]] = {
    "default": torch.cuda.default_stream,
    "side": torch.cuda.Stream,
    "external": external_stream,
    "green": lambda: external_stream(is_green=True),
}


@dataclasses.dataclass
class Block:
    start: int
    size: int
    memory: list[range]
    home: torch.cuda.Stream
    recorded_jobs: list[int] = dataclasses.field(default_factory=list)
    jobs_before_free: int = 0

    def overlaps(self, memory: list[range]) -> bool:
        return any(a.start < b.stop and b.start < a.stop for a in self.memory for b in memory)


class Program:
    """Allocates and frees, and checks each reuse against the stand-in's account of what has finished."""

    def __init__(self) -> None:
        self.live: list[tuple[torch.Tensor, Block]] = []
        self.freed: list[Block] = []
        self.jobs = self.reuses_at_home = self.reuses_elsewhere = 0

    def allocate(self, stream: torch.cuda.Stream, size: int) -> None:
        tensor = made_on(stream, size)
        assert tensor.data_ptr() % 512 == 0
        memory = memory_of(tensor)
        assert not any(block.overlaps(memory) for _, block in self.live)
        for old in (block for block in self.freed if block.overlaps(memory)):
            if old.home == stream:
                assert all(map(cuda.stand_in_is_finished, old.recorded_jobs)), "a recorded stream still uses it"
                self.reuses_at_home += 1
            else:
                assert cuda.stand_in_first_unfinished() >= old.jobs_before_free, "it left its stream too soon"
                self.reuses_elsewhere += 1
        assert cuda.stand_in_early_unmaps() == 0
        self.live.append((tensor, Block(tensor.data_ptr(), size, memory, stream)))

    def use(self, index: int, stream: torch.cuda.Stream, *, is_recorded: bool = False) -> None:
        (tensor, block), job = self.live[index], queue_job(stream)
        self.jobs = job + 1
        if is_recorded and stream != block.home:
            tensor.record_stream(stream)
            block.recorded_jobs.append(job)

    def free(self, index: int, current: torch.cuda.Stream) -> None:
        note_free(self.live[index][0])
        self.freed = [*self.freed[-200:], dataclasses.replace(self.live[index][1], jobs_before_free=self.jobs)]
        with torch.cuda.stream(current):
            del self.live[index]

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
        assert cuda.stand_in_early_unmaps() == 0

    def touched(self) -> int:
        """The bytes of the pages that the live blocks lie in."""
        spans = (range(block.start // PAGE, (block.start + block.size - 1) // PAGE + 1) for _, block in self.live)
        return PAGE * len({page for span in spans for page in span})


@pytest.mark.parametrize("allocator", INSTALLERS)
@pytest.mark.parametrize("then", ["allocate", "allocate with no room", "empty the cache"])
def test_a_block_that_another_stream_still_reads_goes_nowhere_else(allocator: str, then: str) -> None:
    """Made on A, read on B and freed. Then C allocates. A waits for B before the free, or only after all this."""
    INSTALLERS[allocator]()
    program, third = Program(), torch.cuda.Stream()
    for home_kind, reader_kind in itertools.product(STREAMS, STREAMS):
        home, reader = STREAMS[home_kind](), STREAMS[reader_kind]()
        for size, waits_first, is_freed_under_reader in itertools.product([4096, 64 * MIB], BOTH, BOTH):
            limit(100 * MIB if then == "allocate with no room" else 8 * GIB)
            program.allocate(home, size)
            program.use(0, reader)
            if waits_first:
                home.wait_stream(reader)
            program.free(0, reader if is_freed_under_reader else home)
            if then == "empty the cache":
                program.empty_cache()
            for _ in range(1 if then == "allocate with no room" else 4):
                program.allocate(third, size)
            while program.live:
                program.free(0, third)
            torch.cuda.synchronize()
            program.empty_cache()


@pytest.mark.parametrize("allocator", ["adapter", "own"])
def test_a_dead_graphs_memory_goes_nowhere_while_a_replay_may_be_running(allocator: str) -> None:
    INSTALLERS[allocator]()
    program, graph = Program(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        program.allocate(torch.cuda.current_stream(), 64 * MIB)
    program.use(0, external_stream())
    program.free(0, torch.cuda.default_stream())
    del graph
    program.allocate(torch.cuda.Stream(), 64 * MIB)
    program.empty_cache()
    assert torch.cuda.memory_reserved() == 64 * MIB
    assert cuda.stand_in_first_unfinished() == program.jobs


@pytest.mark.parametrize("allocator", INSTALLERS)
@pytest.mark.parametrize("most", [256 * MIB, 8 * GIB])
@pytest.mark.parametrize("seed", range(3))
def test_every_reuse_in_a_random_program_keeps_the_rule(allocator: str, most: int, seed: int) -> None:
    INSTALLERS[allocator]()
    limit(most)
    chance, program = random.Random(seed), Program()
    allocating = [STREAMS[kind]() for kind in (*STREAMS, "side")]
    streams = [*allocating, torch.cuda.Stream(), external_stream()]
    for _ in range(6000):
        stream, index = chance.choice(streams), chance.randrange(max(len(program.live), 1))
        action = chance.choices(["allocate", "use", "free", "wait", "advance", "empty"], [25, 25, 24, 5, 22, 0.2])[0]
        if action == "allocate" and len(program.live) < 40:
            size = int(2 ** chance.uniform(0, 26.5))
            try:
                program.allocate(chance.choice(allocating), size)
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                assert allocator == "own" or program.touched() + -(-size // PAGE) * PAGE > most, "it fits"
        elif action == "use" and program.live:
            program.use(index, stream, is_recorded=chance.random() < 0.3)
        elif action == "free" and program.live:
            program.free(index, stream)
        elif action == "wait":
            stream.wait_stream(chance.choice(streams))
        elif action == "advance":
            cuda.stand_in_advance(handle(stream))
        elif action == "empty":
            program.empty_cache()
    assert program.reuses_at_home > 100
    assert allocator == "own" or program.reuses_elsewhere > 100
