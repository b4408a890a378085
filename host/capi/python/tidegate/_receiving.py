"""Lets a process that is on another allocator receive the tensors of one that is on tidegate.

The package's entry point enables this in every process that imports PyTorch. When a received tensor is dropped, the
process waits for its device, and only then lowers the count by which the sender knows of its receivers.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

# How the handles of tidegate's pages begin.
_MAGIC = b"tidegat"

_IMPORTS = "_tidegate_imports"


def enable(torch: Any, load: Callable[[], ctypes.CDLL]) -> None:
    """Nothing is loaded, and nothing behaves differently, until such a tensor comes."""
    open_pytorchs = torch.UntypedStorage._new_shared_cuda

    def open_any(device: int, handle: bytes, *rest: Any) -> Any:
        if handle.startswith(_MAGIC) and torch.cuda.get_allocator_backend() != "tidegate":
            return _open(torch, load(), device, handle, *rest)
        return open_pytorchs(device, handle, *rest)

    torch.UntypedStorage._new_shared_cuda = staticmethod(open_any)


def _open(
    torch: Any,
    library: ctypes.CDLL,
    device: int,
    handle: bytes,
    size: int,
    offset: int,
    counter: bytes,
    counter_offset: int,
    event: bytes,
    must_wait: bool,
) -> Any:
    """The parameters after `library` are what `UntypedStorage._share_cuda_` gave the sender."""

    def check(status: int) -> None:
        if status != 0:
            raise RuntimeError(library.tidegate_last_error().decode())

    if must_wait:
        torch.cuda.current_stream(device).wait_event(torch.cuda.Event.from_ipc_handle(device, event))
    start, pages = ctypes.c_void_p(), ctypes.c_void_p()
    length = ctypes.c_size_t(len(handle))
    check(library.tidegate_torch_import(device, handle, length, ctypes.byref(start), ctypes.byref(pages)))
    for peer in set(range(torch.cuda.device_count())) - {device}:
        if torch._C._cuda_hasPrimaryContext(peer) and torch.cuda.can_device_access_peer(peer, device):
            check(library.tidegate_torch_enable_peer(peer, device))

    address = (start.value or 0) + offset
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda", device), size)
    # PyTorch keeps `storage` for as long as any tensor has it, and never frees it once Python is ending.
    # The last thing that Python clears is `sys`.
    key = weakref.ref(storage, lambda key: vars(sys)[_IMPORTS].pop(key))
    vars(sys).setdefault(_IMPORTS, {})[key] = _OnDrop(
        partial(library.tidegate_torch_drop_import, pages),
        # The sender may use the memory again as soon as the count falls.
        partial(torch.UntypedStorage._release_ipc_counter_cuda, counter, counter_offset),
    )
    return storage


class _OnDrop:
    """Unlike `weakref.finalize`, it does nothing while exit handlers may still use the tensor."""

    def __init__(self, *calls: Callable[[], object]) -> None:
        self._calls = calls

    def __del__(self) -> None:
        for call in self._calls:
            call()
