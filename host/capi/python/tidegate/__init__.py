"""Runs Rust kernels on PyTorch's, CuPy's and NumPy's arrays, and runs PyTorch on tidegate's GPU allocator.

For kernels, start at `load` and `ops`. For the allocator, call `install` before anything uses CUDA, or run a script as
`python -m tidegate train.py`. Neither needs the other.
"""

import contextlib
import ctypes
import dataclasses
import importlib
import os
import re
import warnings
from collections.abc import Iterator
from operator import index as whole_number
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidegate import _adapter, _groups, _hooks, _receiving

if TYPE_CHECKING:
    from tidegate import ops
    from tidegate._build import BuildError, build
    from tidegate._cupy import share_with_cupy
    from tidegate._kernels import Kernels, load, simulation
    from tidegate._native import Kernel, KernelError, check
    from tidegate._operators import operator

__all__ = ["Stats", "group", "install", "ipc_pool", "reset_peaks", "set_headroom", "sleep", "stats", "wake"]
__all__ += ["BuildError", "Kernel", "KernelError", "Kernels", "build", "check", "load", "operator", "ops", "simulation"]
__all__ += ["share_with_cupy"]

# Every process that imports PyTorch imports this package, so each of these waits for its first use.
_LATER = {
    "_build": ["BuildError", "build"],
    "_cupy": ["share_with_cupy"],
    "_kernels": ["Kernels", "load", "simulation"],
    "_native": ["Kernel", "KernelError", "check"],
    "_operators": ["operator"],
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("tidegate.ops")
    for module, names in _LATER.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"tidegate.{module}"), name))
    raise AttributeError(f"module 'tidegate' has no attribute {name!r}")


_NO_LIMIT = ctypes.c_size_t(-1).value
_OUT_OF_MEMORY = 1

_installed: ctypes.CDLL | None = None
_installed_adapter: ctypes.CDLL | None = None
# Whether `python -m tidegate` installed it, and the script has not called `install` since. It may do so once.
_was_autoloaded = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """One device's memory. The fields are those of the C interface's `tidegate_stats`, in its order."""

    live_bytes: int
    """What the tensors that are alive asked for, unless they are asleep."""
    held_bytes: int
    """What tidegate has from the driver: the live, the pending and the cached."""
    pending_bytes: int
    """Free memory that unfinished work may still use."""
    peak_live_bytes: int
    """The most that was live at once."""
    peak_held_bytes: int
    """The most that was held at once."""
    limit_bytes: int | None
    """The most that may be held, if a limit is set."""
    sleeping_bytes: int = 0
    """What sleeping groups have: their tensors, and their graphs' pools. It is neither live nor held."""


def install(limit: int | None = None) -> None:
    """Makes tidegate PyTorch's CUDA allocator, for the rest of the process. It does not initialise CUDA.

    `limit` is the most bytes that it may hold on each device.

    The first call on a machine compiles a small C++ adapter. Where that cannot be done, it warns with the cause, and
    PyTorch goes without some features.

    Raises `TypeError` or `ValueError` for a bad limit, and `RuntimeError` if PyTorch has used CUDA
    already, if its settings name another backend, if this is the second call, or if there is no GPU to
    serve. Nothing is changed then.
    """
    global _installed, _installed_adapter, _was_autoloaded
    limit_bytes = _NO_LIMIT if limit is None else _checked_limit(limit)

    import torch

    if _installed is not None:
        if not _was_autoloaded:
            raise RuntimeError(
                "tidegate is installed already; to change its limit, call torch.cuda.set_per_process_memory_fraction"
            )
        _was_autoloaded = False
        if limit is not None:
            _check(_installed, _installed.tidegate_set_memory_limit_all(limit_bytes))
        return

    if torch.version.cuda is None:
        raise RuntimeError("tidegate needs a build of PyTorch with CUDA")
    if conflict := _conflicting_setting():
        raise RuntimeError(conflict)
    path = _library_path()
    library = _load(path)
    if library.tidegate_is_simulated():
        raise RuntimeError(
            "tidegate would give PyTorch simulated memory, which no GPU can use; "
            "unset TIDEGATE_DEVICE, and use a library built with the cuda feature"
        )

    try:
        adapter = _adapter.load(torch)
    except _adapter.UnavailableError as cause:
        adapter, warning = None, f"tidegate runs without {_hooks.MISSING}, because {cause}"
    if not (adapter.tidegate_adapter_install() if adapter else _hooks.install(torch, library, path)):
        raise RuntimeError(
            "tidegate.install() was called too late: PyTorch has initialised CUDA, or was given another allocator. "
            "Call it before anything makes a CUDA tensor or stream, or sets or queries the current device"
        )
    _installed, _installed_adapter = library, adapter
    _check(library, library.tidegate_set_memory_limit_all(limit_bytes))
    if adapter is None:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)


def _autoload() -> None:
    """The package's entry point, which PyTorch calls at the end of its import, in any process."""
    global _was_autoloaded
    import torch

    _receiving.enable(torch, lambda: _load(_library_path()))
    if os.environ.get("TIDEGATE_AUTOLOAD") == "1" and _installed is None:
        limit = os.environ.get("TIDEGATE_LIMIT")
        install(int(limit) if limit else None)
        _was_autoloaded = True


def ipc_pool() -> Any:
    """A new `torch.cuda.MemPool` whose memory is from `cudaMalloc`, so that `cudaIpcGetMemHandle` works on its tensors.

    Its memory is outside the limit. Raises `RuntimeError` unless tidegate is installed with its adapter.
    """
    import torch

    adapter = _adapter_for("MemPool")
    return torch.cuda.MemPool(_adapter.plain_allocator(torch, adapter))


@contextlib.contextmanager
def group(name: str) -> Iterator[None]:
    """Puts what this thread allocates meanwhile, on any device, in the group of this name, which can then `sleep`.

    That includes the pool of a CUDA graph that is captured meanwhile. A backward pass runs on this thread, so that its
    gradients are included too. A group can be entered again, and the innermost counts. Allocating in one that is asleep
    raises `RuntimeError`, and so does this, unless tidegate is installed with its adapter.
    """
    import torch

    library, adapter = _library(), _adapter_for("groups")
    number = _groups.number_for(name, lambda text, out: _check(library, library.tidegate_torch_add_group(text, out)))
    _groups.keep_random_state_outside(torch)
    outer = adapter.tidegate_adapter_switch_group(number)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        adapter.tidegate_adapter_switch_group(outer)


def sleep(name: str, *, discard: bool = False) -> None:
    """Waits for the group's devices, and gives back all of its memory there. Its tensors and graphs must not be used
    until it has woken.

    Its contents are kept in pinned memory, or with `discard` they wake as zeros. For a group that is asleep already,
    this only discards them, if it is asked to.

    Raises `KeyError` for a name that `group` has not been given. Raises `RuntimeError`, and leaves the group awake,
    during a capture, if the host cannot pin enough, and while it has a tensor that was sent to another process.
    """
    adapter, label = _adapter_for("groups"), f"tidegate.sleep: {name}"
    _check(_library(), adapter.tidegate_adapter_sleep(_groups.number_of(name), bool(discard), label.encode()))


def wake(name: str) -> None:
    """Gives the group its memory back at the same addresses, and blocks until that has its contents or its zeros.

    Raises `torch.OutOfMemoryError` if it does not fit, and leaves it asleep and whole. It does nothing to a group
    that is awake.
    """
    import torch

    adapter, label = _adapter_for("groups"), f"tidegate.wake: {name}"
    status = adapter.tidegate_adapter_wake(_groups.number_of(name), label.encode())
    if status == _OUT_OF_MEMORY:
        cause = _library().tidegate_last_error().decode()
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to wake the group {name!r}. {cause}")
    _check(_library(), status)


def set_headroom(free_bytes: int, device: int | None = None) -> None:
    """Leaves this much of the device free for libraries that allocate for themselves, such as NCCL."""
    library = _library()
    if not 0 <= whole_number(free_bytes) <= _NO_LIMIT:
        raise ValueError(f"headroom must be from 0 to {_NO_LIMIT} bytes, not {free_bytes}")
    _check(library, library.tidegate_set_headroom(_index(device), whole_number(free_bytes)))


def stats(device: int | None = None) -> Stats:
    """The memory of the CUDA device with this index; by default, of PyTorch's current one."""
    library = _library()
    names = [field.name for field in dataclasses.fields(Stats)]
    words = (ctypes.c_size_t * len(names))()
    _check(library, library.tidegate_get_stats(_index(device), words, ctypes.sizeof(words)))
    figures = dict(zip(names, words, strict=True))
    if _installed_adapter:
        import torch

        # The library also counts PyTorch's rounding, and the free memory of its private pools.
        asked = torch.cuda.memory_stats(_index(device))
        figures["live_bytes"] = asked.get("requested_bytes.all.current", 0)
        figures["peak_live_bytes"] = asked.get("requested_bytes.all.peak", 0)
    limit = figures.pop("limit_bytes")
    return Stats(**figures, limit_bytes=None if limit == _NO_LIMIT else limit)


def reset_peaks(device: int | None = None) -> None:
    """Starts the peaks that `stats` gives for this device again from the present figures."""
    library = _library()
    _check(library, library.tidegate_reset_peaks(_index(device)))
    if _installed_adapter:
        import torch

        torch.cuda.reset_peak_memory_stats(_index(device))


def _library() -> ctypes.CDLL:
    if _installed is None:
        raise RuntimeError("tidegate is not installed; call tidegate.install() first")
    return _installed


def _adapter_for(feature: str) -> ctypes.CDLL:
    _library()
    if _installed_adapter is None:
        raise RuntimeError(f"tidegate runs without its adapter, and so without {feature}")
    return _installed_adapter


def _index(device: int | None) -> int:
    if device is None:
        import torch

        device = torch.cuda.current_device()
    index = whole_number(device)
    if ctypes.c_int(index).value != index:
        raise ValueError(f"{index} is not a device index")
    return index


def _checked_limit(limit: int) -> int:
    if isinstance(limit, bool) or not hasattr(limit, "__index__"):
        raise TypeError(f"limit is a whole number of bytes, such as 20 * 2**30, or None; not {limit!r}")
    if not 0 < limit < _NO_LIMIT:
        raise ValueError(f"limit must be from 1 to {_NO_LIMIT - 1} bytes, or None; not {limit}")
    return whole_number(limit)


def _conflicting_setting() -> str | None:
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if re.search(r"backend\s*:\s*cudaMallocAsync", os.environ.get(variable, "")):
            return f"tidegate and backend:cudaMallocAsync are two allocators; take that setting out of {variable}"
    return None


def _library_path() -> str:
    return os.environ.get("TIDEGATE_LIBRARY") or str(Path(__file__).with_name("libtidegate_capi.so"))


def _load(path: str) -> ctypes.CDLL:
    if "TIDEGATE_LIBRARY" not in os.environ and not Path(path).exists():
        raise RuntimeError("tidegate has no allocator, since it was built where there was no CUDA toolkit")
    try:
        library = ctypes.CDLL(path, os.RTLD_GLOBAL)
    except OSError as error:
        raise RuntimeError(f"tidegate could not load {path}, which needs NVIDIA's driver: {error}") from error
    library.tidegate_is_simulated.restype = ctypes.c_bool
    library.tidegate_last_error.restype = ctypes.c_char_p
    library.tidegate_set_memory_limit_all.argtypes = [ctypes.c_size_t]
    library.tidegate_set_headroom.argtypes = [ctypes.c_int, ctypes.c_size_t]
    library.tidegate_vouch_for_stream.argtypes = [ctypes.c_int, ctypes.c_void_p]
    library.tidegate_get_stats.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
    return library


def _check(library: ctypes.CDLL, status: int) -> None:
    if status != 0:
        raise RuntimeError(library.tidegate_last_error().decode())
