"""What reaches the driver when a Rust kernel is called on CUDA tensors, and CuPy's share of the pool."""

import ctypes
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

import tidegate
from support import GIB, MIB, block, cuda, handle, limit, torch


class Launch(ctypes.Structure):
    _fields_ = [
        ("card", ctypes.c_int),
        ("stream", ctypes.c_size_t),
        ("blocks", ctypes.c_uint),
        ("values", ctypes.c_size_t * 5),
    ]


def saxpy() -> Any:
    kernels = tidegate.load(Path(__file__).parents[4] / "examples/python/kernels")
    cuda.stand_in_note_launches()
    return kernels.saxpy


@pytest.mark.without_tidegate
@pytest.mark.parametrize("card", [0, 1])
def test_a_launch_has_the_tensors_own_addresses_on_their_cards_current_stream(card: int) -> None:
    both, stream, last = torch.empty(300, device=card), torch.cuda.Stream(card), Launch.in_dll(cuda, "stand_in_launch")
    with torch.cuda.stream(stream), torch.cuda.device(0):
        saxpy()[7, 32](2.0, both[:100], both[100:])
        assert torch.cuda.current_device() == 0
    assert (last.card, last.stream, last.blocks) == (card, stream.cuda_stream, 7)
    scale = struct.unpack("I", struct.pack("f", 2.0))[0]
    assert list(last.values) == [scale, both.data_ptr(), 100, both.data_ptr() + 400, 200]
    assert both._version == 1
    with pytest.raises(
        ValueError, match=f"`y` of `saxpy` is PyTorch's, on cuda:{card}, and `x` is PyTorch's, on cuda:"
    ):
        saxpy()[1, 1](2.0, torch.empty(1, device=1 - card), both)


def test_a_first_launch_inside_a_capture_does_not_spoil_it() -> None:
    x, y, graph = torch.empty(8, device=0), torch.empty(8, device=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        saxpy()[1, 8](2.0, x, y)
        captured = torch.cuda.current_stream().cuda_stream
    assert Launch.in_dll(cuda, "stand_in_launch").stream == captured
    graph.replay()


def shared_with_cupy() -> Any:
    """As much of CuPy as the package uses. Its `allocate` is what it would call."""

    class OutOfMemoryError(MemoryError): ...

    def current_stream() -> Any:
        return SimpleNamespace(
            ptr=torch.cuda.current_stream().cuda_stream, is_capturing=torch.cuda.is_current_stream_capturing
        )

    cupy = sys.modules["cupy"] = SimpleNamespace(get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=list))
    cupy.cuda = SimpleNamespace(
        set_allocator=lambda allocate: setattr(cupy, "allocate", allocate),
        get_device_id=lambda: 0,
        get_current_stream=current_stream,
        UnownedMemory=lambda address, size, owner, device: SimpleNamespace(address=address, owner=owner),
        MemoryPointer=lambda memory, offset: memory,
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    )
    tidegate.share_with_cupy()
    return cupy


def test_cupy_and_pytorch_take_turns_in_a_pool_that_holds_only_one() -> None:
    cupy = shared_with_cupy()
    limit(GIB)
    theirs = cupy.allocate(700 * MIB)
    assert tidegate.stats().live_bytes == 700 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        block(700 * MIB)
    del theirs
    ours = block(700 * MIB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.allocate(ours.nbytes)


def test_what_cupy_allocates_in_a_capture_lives_as_long_as_the_graph() -> None:
    cupy, stream, graph = shared_with_cupy(), torch.cuda.Stream(), ctypes.c_void_p()
    with torch.cuda.stream(stream):
        cuda.cudaStreamBeginCapture(handle(stream), 0)
        cupy.allocate(4 * MIB)
        assert cuda.cudaStreamEndCapture(handle(stream), ctypes.byref(graph)) == 0
    assert tidegate.stats().live_bytes == 4 * MIB
    cuda.cudaGraphExecDestroy(graph)
    while tidegate.stats().live_bytes:
        time.sleep(0.001)
