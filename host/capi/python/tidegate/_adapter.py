"""Compiles the C++ adapter against the PyTorch that is installed, once, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# The versions of PyTorch that it serves, and the standard of C++ that the headers of each need.
_STANDARDS = {"2.11": 17, "2.12": 20, "2.13": 20, "2.14": 20, "2.15": 20, "2.16": 20}

_SOURCE = Path(__file__).with_name("adapter.cpp")


class UnavailableError(Exception):
    """Why the adapter cannot be used here."""


def load(torch: Any) -> ctypes.CDLL:
    """The library must have been loaded with its symbols global."""
    if _series(torch.__version__) not in _STANDARDS:
        oldest, *_, newest = _STANDARDS
        raise UnavailableError(f"its adapter is for PyTorch {oldest} to {newest}, and this is {torch.__version__}")
    try:
        adapter = ctypes.CDLL(str(_built(torch)))
    except OSError as error:
        raise UnavailableError(f"its adapter could not be loaded, or kept under XDG_CACHE_HOME: {error}") from error
    adapter.tidegate_adapter_matches.restype = adapter.tidegate_adapter_install.restype = ctypes.c_bool
    adapter.tidegate_adapter_sleep.argtypes = [ctypes.c_uint32, ctypes.c_bool, ctypes.c_char_p]
    if not adapter.tidegate_adapter_matches():
        raise UnavailableError("its library is of another version than its Python package")
    return adapter


@functools.cache  # A pool does not keep its allocator alive.
def plain_allocator(torch: Any, adapter: ctypes.CDLL) -> Any:
    """One for a `MemPool`, over `cudaMalloc` and `cudaFree`."""
    names = "tidegate_adapter_allocate_plain", "tidegate_adapter_free_plain"
    return torch.cuda.memory.CUDAPluggableAllocator(adapter._name, *names).allocator()


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _built(torch: Any) -> Path:
    home = Path(torch.__file__).parent
    identity = [
        str(home),
        torch.__version__,
        torch.version.git_version,
        *map(Path.read_text, [_SOURCE, *sorted(_SOURCE.parent.rglob("*.h")), Path(__file__)]),
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "tidegate")
    built = cache / f"adapter-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    if built.exists():
        return built

    cache.mkdir(parents=True, exist_ok=True)
    # The ranks of a job all start at once. One compiles, and the rest wait for it.
    with built.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            # Machines that share this folder may not share the lock.
            partial = built.with_suffix(f".{os.urandom(4).hex()}.partial")
            arguments = [*command(home, torch.__version__), "-o", str(partial)]
            outcome = subprocess.run(arguments, capture_output=True, text=True)
            if outcome.returncode != 0:
                raise UnavailableError(f"its adapter did not compile:\n{outcome.stderr[:2000]}")
            partial.replace(built)
    return built


def command(torch_home: Path, version: str, source: Path = _SOURCE) -> list[str]:
    """The compiler's command, without its output."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise UnavailableError(
            f"its adapter needs a C++ compiler, and there is no {compiler[0]}; install g++, or set CXX"
        )
    return [
        *compiler,
        f"-std=c++{_STANDARDS[_series(version)]}",
        *["-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", str(source)],
        *(f"-isystem{folder}" for folder in [torch_home / "include", *cuda_headers()]),
        # CUDA's runtime is left to be found among what PyTorch has loaded, so that there is only one.
        *[f"-L{torch_home / 'lib'}", f"-Wl,-rpath,{torch_home / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cuda"],
    ]


def cuda_headers() -> list[Path]:
    """PyTorch's wheels bring the runtime's headers but for `crt/`, which Triton's has. So does a toolkit."""

    def inside(package: str, pattern: str) -> list[Path]:
        spec = importlib.util.find_spec(package)
        homes = spec.submodule_search_locations if spec else None
        return [folder for home in homes or [] for folder in sorted(Path(home).glob(pattern))]

    toolkits = [
        Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"),
        *Path(sys.prefix).glob("targets/*/include"),
    ]
    folders = [
        *inside("nvidia", "*/include"),
        *toolkits,
        *inside("triton", "backends/nvidia/include"),
        Path("/usr/include"),
    ]
    found = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        folder = next((folder for folder in folders if (folder / header).exists()), None)
        if folder is None:
            raise UnavailableError(f"its adapter needs CUDA's {header}; set CUDA_HOME to a toolkit")
        found.append(folder)
    # The compiler has its own folder last, and needs it so.
    return [folder for folder in found if folder != Path("/usr/include")]
