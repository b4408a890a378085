"""Child processes, and the stand-in's controls. Import PyTorch from here, so that the stand-in is loaded first."""

import contextlib
import ctypes
import faulthandler
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

import tidegate
from tidegate import _adapter

cuda = ctypes.CDLL(os.environ["STAND_IN"], os.RTLD_GLOBAL)
cuda.stand_in_used.restype = cuda.stand_in_device_waits.restype = cuda.stand_in_early_unmaps.restype = ctypes.c_long
cuda.stand_in_new_stream.restype = cuda.stand_in_first_address.restype = ctypes.c_void_p

import torch  # noqa: E402
import torch._inductor  # noqa: E402  A snapshot needs it, and each child would take seconds over it.

MIB, GIB = 2**20, 2**30
PAGE = 2 * MIB
CARD = 8 * GIB
TIME_LIMIT = int(os.environ.get("TIME_LIMIT", 240))


def since(version: str, feature: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(torch.__version__ < version, reason=f"PyTorch has {feature} from {version}")


def in_child(call: Callable[[], Any], *, with_tidegate: bool) -> Any:
    """What `call` returns in a forked process. This one must not have used CUDA."""
    ours, theirs = multiprocessing.Pipe()

    def serve() -> None:
        faulthandler.dump_traceback_later(TIME_LIMIT, exit=True, file=sys.__stderr__)
        try:
            if with_tidegate:
                with warnings.catch_warnings(action="error"):
                    tidegate.install()
            outcome = call(), None
        except BaseException:
            outcome = None, traceback.format_exc()
        faulthandler.cancel_dump_traceback_later()
        theirs.send(outcome)

    faulthandler.cancel_dump_traceback_later()
    child = multiprocessing.get_context("fork").Process(target=serve)
    child.start()
    theirs.close()
    value, error = ours.recv()
    child.join()
    assert error is None, error
    assert child.exitcode == 0
    return value


def install_hooks() -> None:
    """Installs tidegate as on a machine with no compiler."""
    torch.__version__ = "2.10.0"
    with warnings.catch_warnings(action="ignore"):
        tidegate.install()
    assert torch.cuda.get_allocator_backend() == "pluggable"


INSTALLERS: dict[str, Callable[[], None]] = {"adapter": tidegate.install, "hooks": install_hooks, "own": lambda: None}


def on_both(call: Callable[[], Any]) -> list[Any]:
    """What `call` returns on tidegate, and on PyTorch's own allocator."""
    return [in_child(call, with_tidegate=with_tidegate) for with_tidegate in (True, False)]


def python(*arguments: object, **environment: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "LD_PRELOAD": os.environ["STAND_IN"], **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT)


def probe() -> ctypes.CDLL:
    """The allocator's methods that Python cannot call."""
    built = Path(os.environ["STAND_IN"]).with_name("libprobe.so")
    if not built.exists():
        source = Path(__file__).with_name("probe.cpp")
        subprocess.run(
            [*_adapter.command(Path(torch.__file__).parent, torch.__version__, source), "-o", built], check=True
        )
    return ctypes.CDLL(str(built))


def block(size: int, device: int = 0) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def filled(size: int, value: int, device: int = 0) -> torch.Tensor:
    return torch.full((size,), value, dtype=torch.uint8).to(device)


def values(tensor: torch.Tensor) -> list[int]:
    return torch.bincount(tensor.cpu()).nonzero().flatten().tolist()


def overlap(start: int, size: int, tensor: torch.Tensor) -> bool:
    return start < tensor.data_ptr() + tensor.nbytes and tensor.data_ptr() < start + size


def memory_of(tensor: torch.Tensor) -> list[range]:
    """Its bytes, at the addresses that their pages were first mapped at. They are scattered if it is stitched."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    runs: list[range] = []
    for low, high in itertools.pairwise([start, *range(start + PAGE - start % PAGE, end, PAGE), end]):
        first = cuda.stand_in_first_address(ctypes.c_void_p(low))
        runs.append(range(runs.pop().start if runs and runs[-1].stop == first else first, first + high - low))
    return runs


def is_mapped(address: int) -> bool:
    return bool(cuda.stand_in_is_mapped(ctypes.c_void_p(address)))


def limit(size: int) -> None:
    torch.cuda.set_per_process_memory_fraction(size / CARD)


def external_stream(*, is_green: bool = False, is_blocking: bool = False) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(cuda.stand_in_new_stream(is_green, is_blocking))


def handle(stream: torch.cuda.Stream) -> ctypes.c_void_p:
    return ctypes.c_void_p(stream.cuda_stream)


def made_on(stream: torch.cuda.Stream, size: int) -> torch.Tensor:
    with torch.cuda.stream(stream):
        return block(size)


def queue_job(stream: torch.cuda.Stream) -> int:
    """Work that finishes only when the host waits for it."""
    return int(cuda.stand_in_queue(handle(stream)))


def note_free(tensor: torch.Tensor) -> None:
    """Has the stand-in count each of its pages that is unmapped before the jobs so far have finished."""
    cuda.stand_in_note_free(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))


def custom_allocator() -> Any:
    """An allocator for a `MemPool`, which refuses more than 1 GiB."""
    names = "stand_in_supply", "stand_in_take_back"
    return torch.cuda.memory.CUDAPluggableAllocator(os.environ["STAND_IN"], *names).allocator()


@contextlib.contextmanager
def stalled(stream: torch.cuda.Stream) -> Iterator[None]:
    """What the stream is given meanwhile has not finished."""
    cuda.stand_in_stall(handle(stream))
    try:
        yield
    finally:
        cuda.stand_in_release()


def ends_while_stalled(stream: torch.cuda.Stream, call: Callable[[], object]) -> bool:
    thread = threading.Thread(target=call)
    with stalled(stream):
        thread.start()
        thread.join(30)
        has_ended = not thread.is_alive()
    thread.join()
    return has_ended
