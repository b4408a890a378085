"""What the allocator does while a second stream is held up."""

from collections.abc import Iterator
from typing import Any

import torch

from jobs import GPU, MIB, block, limit_to

ELEMENTS = 2**22
# About two seconds, which outlasts other processes' time slices on the GPU.
DELAY_CYCLES = 4 * 10**9


def beside_a_stall() -> Iterator[dict[str, bool]]:
    """Steps on two streams, cold and then warm under a limit, while a third is held up. Then the cache is emptied."""
    collective, main, side = torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream()

    def step() -> None:
        with torch.cuda.stream(side):
            batch = block(256 * MIB).fill_(1)
        main.wait_stream(side)
        batch.record_stream(main)
        batch.add_(block(256 * MIB).fill_(1))
        main.synchronize()

    # A kernel's first launch may wait for the device while it loads.
    step()
    torch.cuda.empty_cache()
    with torch.cuda.stream(collective):
        torch.cuda._sleep(3 * DELAY_CYCLES)
    for _ in range(3):
        step()
    is_cold_free = not collective.query()
    limit_to(torch.cuda.memory_reserved() + MIB)
    for _ in range(20):
        step()
    is_warm_free = not collective.query()
    torch.cuda.empty_cache()
    yield {
        "a cold step with room to spare does not wait": is_cold_free,
        "a warm step does not wait": is_warm_free,
        "empty_cache waits, and gives all back": collective.query() and torch.cuda.memory_reserved() == 0,
    }


def delayed_reads() -> Iterator[dict[str, Any]]:
    """A tensor is freed while the second stream has yet to read it."""
    # A kernel's first launch may wait for the device while it loads, which would hide the race.
    delayed_read(delay_cycles=1, protect=True)
    yield delayed_read(DELAY_CYCLES, protect=False)
    yield delayed_read(DELAY_CYCLES, protect=True)


def delayed_read(delay_cycles: int, *, protect: bool) -> dict[str, Any]:
    # With no holes left by the last read, the freed block is the first that fits.
    torch.cuda.empty_cache()
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    seen, source = torch.zeros(ELEMENTS, device=GPU), torch.ones(2 * ELEMENTS, device=GPU)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        torch.cuda._sleep(delay_cycles)
        torch.mul(source[ELEMENTS:], 1, out=seen)
    if protect:
        source[ELEMENTS:].record_stream(side)
    del source

    # Several at once, so that one of them takes the freed block if it is on offer.
    newcomers = [torch.full((2 * ELEMENTS,), -1.0, device=GPU) for _ in range(8)]
    main.synchronize()
    was_delayed = not side.query()
    side.synchronize()
    del newcomers
    return {"elements": ELEMENTS, "wrong": int((seen != 1).sum()), "was_delayed": was_delayed}
