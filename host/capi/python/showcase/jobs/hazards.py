"""Programs with several streams that are right on PyTorch's own allocator, with no `record_stream`.

Each gives what was wrong, if anything. The first word of its name says what it rests on:

    recipe   Every use is synchronised with the creation stream before the free, as the page on `record_stream` says.
    rule     The free comes first, but the creation stream allocates nothing until it has waited. That page promises
             that freed memory serves only the stream that it was created on.
    lenient  `empty_cache` waits for the device, which PyTorch's allocator does and does not promise.
    racy     Nothing. It is wrong on every allocator, which shows that the others could be.
"""

import ctypes
import functools
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.cuda import Stream, current_stream
from torch.cuda import stream as on

from jobs import GPU, MIB, limit_to

FLOATS = 16 * MIB
# About 0.4 s.
DELAY_CYCLES = 8 * 10**8
AT_ONCE = 4

# Each program is first run with no delay, since a kernel's first launch may wait for the device and so hide a race.
delay = 1


def full(value: float, floats: int = FLOATS) -> torch.Tensor:
    return torch.full((floats,), float(value), device=GPU)


def slow_copy(source: torch.Tensor, target: torch.Tensor) -> None:
    torch.cuda._sleep(delay)
    torch.mul(source, 1, out=target)


def leave_room_for_one_more(floats: int = FLOATS) -> None:
    limit_to(int(2.6 * 4 * floats))


def scribble(stream: Stream, floats: int = FLOATS, count: int = 6) -> list[torch.Tensor]:
    """Makes tensors and fills them. One of them takes a freed block, if that is on offer."""
    made = []
    with on(stream):
        for _ in range(count):
            made.append(full(-1, floats))
            time.sleep(0.01 if delay > 1 else 0)
    return made


def unless_ones(tensor: torch.Tensor) -> str:
    torch.cuda.synchronize()
    count = int((tensor.cpu() != 1).sum())
    return f"{count} of {tensor.numel()} values" if count else ""


def three_streams(
    home: str, wait: str, freed_under: str = "a", then: str = "allocate", floats: int = FLOATS, reader: str = "side"
) -> str:
    """Made on A, read on B and freed. Then C allocates. A waits for B before the free, or only after all this."""
    a = current_stream() if home == "default" else Stream()
    b, c = {"default": current_stream(), "a": a, "side": Stream()}[reader], Stream()
    out = full(0, floats)
    with on(a):
        x = full(1, floats)
    torch.cuda.synchronize()
    if then == "pressure":
        leave_room_for_one_more(floats)
    with on(b):
        slow_copy(x, out)
        done = b.record_event()
    if wait == "before":
        a.wait_event(done)
    with on(a if freed_under == "a" else b):
        del x
    if then == "empty_cache":
        torch.cuda.empty_cache()
    else:
        _kept = scribble(a if then == "a_allocates" else c, floats, 1 if then == "pressure" else 6)
    a.wait_event(done)
    return unless_ones(out)


def pinned_upload() -> str:
    with on(Stream()):
        host = torch.ones(FLOATS).pin_memory()
        torch.cuda._sleep(delay)
        x = host.to(GPU, non_blocking=True)
        out = x * 1
        del host, x
    _kept = [torch.full((FLOATS,), -1.0, pin_memory=True) for _ in range(2)], scribble(Stream())
    return unless_ones(out)


def fresh_buffer(*, pressure: bool) -> str:
    """The main stream is idle, so a buffer that it allocates is filled on a copy stream with no wait."""
    main, worker, copier = current_stream(), Stream(), Stream()
    host, out = torch.full((FLOATS,), -1.0, pin_memory=True), full(0)
    with on(worker):
        x = full(1)
    torch.cuda.synchronize()
    if pressure:
        leave_room_for_one_more()
    with on(worker):
        slow_copy(x, out)
        del x
    main.synchronize()
    buffer = torch.empty(FLOATS, device=GPU)
    with on(copier):
        buffer.copy_(host, non_blocking=True)
    main.wait_stream(copier)
    return unless_ones(out)


def two_towers(*, sleep: bool, steps: int = 24) -> str:
    """Two branches on two streams. The forward pass follows the recipe, and it is autograd that frees the inputs."""

    def tower(depth: int) -> torch.nn.Sequential:
        layers = (layer for _ in range(depth) for layer in (torch.nn.Linear(2048, 2048), torch.nn.Tanh()))
        return torch.nn.Sequential(*layers).to(GPU)

    def gradients(streams: list[Stream]) -> list[torch.Tensor]:
        inputs, outputs = [part * 2 for part in data], []
        for net, stream in zip(towers, streams, strict=True):
            net.zero_grad()
            stream.wait_stream(main)
            with on(stream):
                outputs.append(net(inputs[len(outputs)]))
        for stream in streams:
            main.wait_stream(stream)
        del inputs
        if sleep:
            outputs[1].register_hook(lambda _: torch.cuda._sleep(delay // steps))
        loss = (outputs[0] - outputs[1]).square().sum()
        loss.item()
        loss.backward()
        torch.cuda.synchronize()
        return [net[0].weight.grad.cpu() for net in towers]

    def is_right() -> bool:
        pairs = zip(gradients(sides), expected, strict=True)
        return all((found - right).norm() <= 1e-3 * right.norm() for found, right in pairs)

    torch.manual_seed(0)
    towers, main, sides = [tower(4), tower(8)], current_stream(), [Stream(), Stream()]
    data = torch.randn(2, 8192, 2048, device=GPU)
    expected = gradients([main, main])
    wrong = sum(not is_right() for _ in range(steps if delay > 1 else 1))
    return f"the gradients of {wrong} of {steps} steps" if wrong else ""


def backward_on_one_side_stream() -> str:
    with on(Stream()):
        weights, x = full(3).requires_grad_(), full(1)
        y = weights * x
        del x
        y.register_hook(lambda _: torch.cuda._sleep(delay))
        y.sum().backward()
    _kept = scribble(Stream())
    return unless_ones(weights.grad)


def read_and_free(out: torch.Tensor) -> torch.cuda.Event:
    """Makes a tensor on the current stream, copies it to `out` there, and frees it."""
    slow_copy(full(1), out)
    done = torch.cuda.Event()
    done.record()
    return done


def one_stream(get: Callable[[], Stream], leave: Callable[[], Any] = lambda: None) -> str:
    """Made, read and freed on one stream, which is of an unusual kind. Then an ordinary stream allocates."""
    other, out = Stream(), full(0)
    torch.cuda.synchronize()
    with on(get()):
        done = read_and_free(out)
    leave()
    _kept = scribble(other)
    done.synchronize()
    return unless_ones(out)


@functools.cache
def green_context() -> Any:
    full(0, 1)
    return torch.cuda.green_contexts.GreenContext.create(32, 0)


def in_green_context(*, pops_first: bool) -> str:
    context, other, out = green_context(), Stream(), full(0)
    torch.cuda.synchronize()
    context.set_context()
    done = read_and_free(out)
    if pops_first:
        context.pop_context()
    _kept = scribble(other if pops_first else context.Stream())
    done.synchronize()
    if not pops_first:
        context.pop_context()
    return unless_ones(out)


def recorded_green_reader(*, is_default: bool) -> str:
    """Read on a green context's stream, which is recorded. Then the creation stream allocates at once."""
    context, home, out = green_context(), Stream(), full(0)
    with on(home):
        x = full(1)
    torch.cuda.synchronize()
    if is_default:
        context.set_context()
    with on(current_stream() if is_default else context.Stream()):
        slow_copy(x, out)
        x.record_stream(current_stream())
        done = current_stream().record_event()
        del x
    if is_default:
        context.pop_context()
    _kept = scribble(home)
    done.synchronize()
    return unless_ones(out)


def external(*, destroy: bool) -> str:
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()

    def get() -> Stream:
        if driver.cuStreamCreate(ctypes.byref(handle), 1) != 0:
            raise RuntimeError("the driver made no stream")
        return torch.cuda.ExternalStream(handle.value)

    return one_stream(get, lambda: destroy and driver.cuStreamDestroy_v2(handle))


def per_thread_stream() -> str:
    """`cudaStreamPerThread`, as CuPy can be told to use, in a worker thread."""
    other, out, events, freed, finished = Stream(), full(0), [], threading.Event(), threading.Event()
    torch.cuda.synchronize()

    def work() -> None:
        torch.cuda.set_device(0)
        full(0, 1)
        with on(torch.cuda.ExternalStream(2)):
            events.append(read_and_free(out))
        freed.set()
        finished.wait(20)

    (thread := threading.Thread(target=work)).start()
    freed.wait(20)
    _kept = scribble(other)
    events[0].synchronize()
    finished.set()
    thread.join()
    return unless_ones(out)


def dead_graph(*, empties_cache: bool) -> str:
    side, other, out = Stream(), Stream(), full(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        slow_copy(full(1), out)
    with on(side):
        graph.replay()
    del graph
    if empties_cache:
        torch.cuda.empty_cache()
    _kept = scribble(other)
    return unless_ones(out)


HAZARDS: dict[str, Callable[[], str]] = {
    "racy_creation_stream_allocates": partial(three_streams, "default", "after", then="a_allocates"),
    "recipe_one_stream": partial(three_streams, "side", "after", reader="a"),
    "recipe_one_stream_pressure": partial(three_streams, "side", "after", reader="a", then="pressure"),
    "recipe_fsdp2": partial(three_streams, "side", "before"),
    "recipe_fsdp2_default_home": partial(three_streams, "default", "before"),
    "recipe_fsdp2_small": partial(three_streams, "side", "before", floats=1024),
    "recipe_fsdp2_pressure": partial(three_streams, "side", "before", then="pressure"),
    "recipe_fsdp2_empty_cache": partial(three_streams, "side", "before", then="empty_cache"),
    "recipe_pinned_upload": pinned_upload,
    "recipe_backward_on_one_side_stream": backward_on_one_side_stream,
    "recipe_fresh_buffer": partial(fresh_buffer, pressure=False),
    "recipe_fresh_buffer_pressure": partial(fresh_buffer, pressure=True),
    "recipe_external_stream": partial(external, destroy=False),
    "recipe_external_stream_destroyed": partial(external, destroy=True),
    "recipe_per_thread_stream": per_thread_stream,
    "recipe_green_stream": partial(one_stream, lambda: green_context().Stream()),
    "recipe_green_context": partial(in_green_context, pops_first=False),
    "recipe_green_context_popped": partial(in_green_context, pops_first=True),
    "recipe_green_stream_recorded": partial(recorded_green_reader, is_default=False),
    "recipe_green_default_stream_recorded": partial(recorded_green_reader, is_default=True),
    "rule_late_wait_default_home": partial(three_streams, "default", "after"),
    "rule_late_wait_default_home_small": partial(three_streams, "default", "after", floats=1024),
    "rule_late_wait_default_home_freed_under_reader": partial(three_streams, "default", "after", "b"),
    "rule_late_wait_default_home_pressure": partial(three_streams, "default", "after", then="pressure"),
    "rule_late_wait_side_home": partial(three_streams, "side", "after"),
    "rule_late_wait_side_home_freed_under_reader": partial(three_streams, "side", "after", "b"),
    "rule_late_wait_side_home_default_reader": partial(three_streams, "side", "after", reader="default"),
    "rule_late_wait_side_home_pressure": partial(three_streams, "side", "after", then="pressure"),
    "rule_two_towers_backward": partial(two_towers, sleep=True),
    "rule_two_towers_backward_no_sleep": partial(two_towers, sleep=False),
    "rule_dead_graph": partial(dead_graph, empties_cache=False),
    "lenient_dead_graph_empty_cache": partial(dead_graph, empties_cache=True),
    "lenient_late_wait_empty_cache": partial(three_streams, "default", "after", then="empty_cache"),
}


def run(name: str) -> str:
    global delay
    try:
        HAZARDS[name]()
        torch.cuda.synchronize()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()
        delay = DELAY_CYCLES
        return HAZARDS[name]()
    except RuntimeError as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"


def run_all() -> Iterator[dict[str, str]]:
    """Each has a forked process, so that a fault in one spoils no other."""
    with multiprocessing.get_context("fork").Pool(AT_ONCE, maxtasksperchild=1) as pool:
        outcomes = pool.map(run, HAZARDS, chunksize=1)
    yield dict(zip(HAZARDS, outcomes, strict=True))
