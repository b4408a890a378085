"""The real library on the simulated device, under a stand-in for PyTorch."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tidegate

POINTER, SIZE, INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class PluggableAllocator:
    """Calls each address that it is given with the C signature that PyTorch gives it."""

    def __init__(self, path: str, alloc: str, free: str) -> None:
        library = ctypes.CDLL(path)
        self.alloc = ctypes.CFUNCTYPE(POINTER, SIZE, INT, POINTER)((alloc, library))
        self.free = ctypes.CFUNCTYPE(None, POINTER, SIZE, INT, POINTER)((free, library))

    def allocator(self) -> "PluggableAllocator":
        return self

    def set_record_stream_fn(self, address: int) -> None:
        self.record_stream = ctypes.CFUNCTYPE(None, POINTER, POINTER)(address)

    def set_reset_fn(self, address: int) -> None:
        self.empty_cache = ctypes.CFUNCTYPE(None)(address)

    def set_memory_fraction_fn(self, address: int) -> None:
        self.set_memory_fraction = ctypes.CFUNCTYPE(None, ctypes.c_double, INT)(address)


@pytest.fixture(scope="session")
def library_path() -> str:
    """What `TIDEGATE_LIBRARY` names, or else a fresh build."""
    if path := os.environ.get("TIDEGATE_LIBRARY"):
        return path
    # With the whole workspace's features, so that what its other builds have compiled serves this one.
    build = ["cargo", "build", "--lib", "--message-format=json-render-diagnostics"]
    output = subprocess.run(build, cwd=Path(__file__).parents[4], stdout=subprocess.PIPE, text=True, check=True).stdout
    artifacts = (path for line in output.splitlines() for path in json.loads(line).get("filenames", []))
    return next(path for path in artifacts if path.endswith("libtidegate_capi.so"))


@pytest.fixture
def torch(monkeypatch: pytest.MonkeyPatch, library_path: str) -> SimpleNamespace:
    """As much of a PyTorch that has no adapter as the plug-in uses, in a process where it has not been installed."""

    def change_current_allocator(allocator: PluggableAllocator) -> None:
        if torch.has_used_cuda:
            raise RuntimeError("Can't swap an already initialized allocator")
        torch.allocator = allocator

    class Stream:
        stream_id: int
        cuda_stream: int
        device_index = 0

        def __new__(cls, stream_id: int, handle: int) -> "Stream":
            stream = super().__new__(cls)
            stream.stream_id, stream.cuda_stream = stream_id, handle
            return stream

    memory = SimpleNamespace(
        CUDAPluggableAllocator=PluggableAllocator, change_current_allocator=change_current_allocator
    )
    cuda = SimpleNamespace(memory=memory, Stream=Stream, current_device=lambda: 0)
    torch = SimpleNamespace(
        cuda=cuda, __version__="2.10.0", version=SimpleNamespace(cuda="13.0"), allocator=None, has_used_cuda=False
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(tidegate, "_installed", None)
    monkeypatch.setenv("TIDEGATE_LIBRARY", library_path)
    monkeypatch.setenv("TIDEGATE_DEVICE", "sim")
    return torch


@pytest.fixture
def library(monkeypatch: pytest.MonkeyPatch, torch: SimpleNamespace, library_path: str) -> ctypes.CDLL:
    """The library, passed off as having a GPU."""
    library = tidegate._load(library_path)
    library.tidegate_is_simulated = lambda: False
    monkeypatch.setattr(tidegate, "_load", lambda _: library)
    return library
