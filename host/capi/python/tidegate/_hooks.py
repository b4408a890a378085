"""Installs tidegate through PyTorch's pluggable hooks, which need no compiler, and carry less than the adapter."""

import ctypes
import os
from typing import Any

MISSING = (
    "memory statistics, torch.OutOfMemoryError, cudnn.benchmark, CUDA graphs, MemPool, snapshots, "
    "sending tensors, caching_allocator_enable and PYTORCH_ALLOC_CONF"
)

# Each setter of PyTorch's allocator, and the function of the library that it is given.
_HOOKS = {
    "set_record_stream_fn": "tidegate_record_stream",
    "set_reset_fn": "tidegate_empty_cache",
    "set_memory_fraction_fn": "tidegate_set_memory_fraction",
}


def install(torch: Any, library: ctypes.CDLL, path: str) -> bool:
    """False if PyTorch has begun to use another allocator."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return True  # PyTorch's own allocator then caches nothing, which is all that tidegate would do.
    allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "tidegate_alloc", "tidegate_free")
    for setter, function in _HOOKS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(library[function], ctypes.c_void_p).value)
    try:
        torch.cuda.memory.change_current_allocator(allocator)
    except RuntimeError:
        return False
    _vouch_for_streams(library, torch.cuda.Stream)
    return True


def _vouch_for_streams(library: ctypes.CDLL, stream_class: Any) -> None:
    """Vouches for each of PyTorch's own streams when Python first sees it. PyTorch never destroys those."""
    make = stream_class.__new__
    vouched: set[int] = set()

    def make_and_vouch(cls: type, *args: Any, **kwargs: Any) -> Any:
        stream = make(cls, *args, **kwargs)
        # An external stream's identity is its handle, which is even, and the default stream's is zero.
        is_new = stream.stream_id % 2 == 1 and stream.cuda_stream not in vouched
        # During a capture this fails, and the stream is as safe as it was.
        if is_new and library.tidegate_vouch_for_stream(stream.device_index, stream.cuda_stream) == 0:
            vouched.add(stream.cuda_stream)
        return stream

    stream_class.__new__ = staticmethod(make_and_vouch)
