"""The names of groups, and what PyTorch must not allocate inside one."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()
# The library's number for each name.
_numbers: dict[str, int] = {}
# For each device, a graph that is never captured.
_graphs: dict[int, Any] = {}


def number_for(name: str, add: Callable[[bytes, Any], None]) -> int:
    """For a new name, `add` is given its bytes and a place for its number."""
    if not isinstance(name, str):
        raise TypeError(f"a group's name is a string, not {name!r}")
    with _lock:
        if name not in _numbers:
            number = ctypes.c_uint32()
            add(name.encode(), ctypes.byref(number))
            _numbers[name] = number.value
        return _numbers[name]


def number_of(name: str) -> int:
    if name not in _numbers:
        raise KeyError(f"there is no group {name!r}; the groups are {sorted(_numbers)}")
    return _numbers[name]


def keep_random_state_outside(torch: Any) -> None:
    """A device's generator allocates two tensors for its first graph, which every later graph then writes. So they are
    allocated now, and kept, rather than by a graph inside a group, where they would sleep. After PyTorch 2.11,
    each graph has its own."""
    if not torch.__version__.startswith("2.11."):
        return
    device = torch.cuda.current_device()
    with _lock:
        if device not in _graphs and not torch.cuda.is_current_stream_capturing():
            graph = torch.cuda.CUDAGraph()
            with torch.inference_mode(False):
                graph.register_generator_state(torch.cuda.default_generators[device])
            _graphs[device] = graph
