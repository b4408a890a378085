"""Has CuPy take its memory from PyTorch's allocator."""

from typing import Any

import cupy
import torch


def share_with_cupy() -> None:
    """Gives CuPy the pool that PyTorch has, for the rest of the process, so that what one frees the other can use.

    After `install` that is tidegate's, with its limit and its statistics. What CuPy's own pool has cached is released.
    """
    cupy.cuda.set_allocator(_allocate)
    cupy.get_default_memory_pool().free_all_blocks()


class _Block:
    """It goes back when the last array that uses it has gone."""

    def __init__(self, address: int) -> None:
        self.address = address
        # PyTorch's module may have been cleared by then, if the interpreter is exiting.
        self._free = torch._C._cuda_cudaCachingAllocator_raw_delete

    def __del__(self) -> None:
        self._free(self.address)


def _allocate(size: int) -> Any:
    device, stream = cupy.cuda.get_device_id(), cupy.cuda.get_current_stream()
    try:
        block = _Block(torch.cuda.caching_allocator_alloc(size, device, stream.ptr))
    except torch.OutOfMemoryError as cause:
        raise cupy.cuda.memory.OutOfMemoryError(size, torch.cuda.memory_reserved(device)) from cause
    if stream.is_capturing():
        from tidegate import _native

        # A replay uses the block after its array has gone, and this pool would give it to anything.
        _native.keep_if_captured(device, stream.ptr, block)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size, block, device), 0)
