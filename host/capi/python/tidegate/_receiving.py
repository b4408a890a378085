"""Lets a process that is on another allocator receive the tensors of one that is on tidegate."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

# How the handles of `host/src/link/pages.rs` begin.
_MAGIC = b"tidegat"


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
    if must_wait:
        torch.cuda.current_stream(device).wait_event(torch.cuda.Event.from_ipc_handle(device, event))
    start, pages = ctypes.c_void_p(), ctypes.c_void_p()
    length = ctypes.c_size_t(len(handle))
    if library.tidegate_torch_import(device, handle, length, ctypes.byref(start), ctypes.byref(pages)) != 0:
        raise RuntimeError(library.tidegate_last_error().decode())

    def close() -> None:
        library.tidegate_torch_drop_import(pages)
        # The sender may use the memory again as soon as the count falls.
        torch.cuda.current_stream(device).synchronize()
        torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)

    address = (start.value or 0) + offset
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda", device), size)
    # PyTorch keeps this object for as long as any tensor has the storage.
    weakref.finalize(storage, close)
    return storage
