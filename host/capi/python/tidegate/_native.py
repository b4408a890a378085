"""Replaces itself with the Rust extension: the build for CUDA where that loads, and otherwise the one without."""

import atexit
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType


def _open(path: str | Path) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(__name__, str(path))
    spec = importlib.machinery.ModuleSpec(__name__, loader, origin=str(path))
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _open_best() -> ModuleType:
    if path := os.environ.get("TIDEGATE_EXTENSION"):
        return _open(path)
    try:
        return _open(Path(__file__).with_name("_native_cuda.so"))
    except ImportError:  # There is no driver, or there was no toolkit.
        return _open(Path(__file__).with_name("_native_simulated.so"))


_extension = sys.modules[__name__] = _open_best()


@atexit.register
def _report_panic() -> None:
    """A kernel's panic ends the program with PyTorch's or CuPy's error, which cannot say where it was."""
    try:
        _extension.check()
    except _extension.KernelError as panic:
        print(f"tidegate: {panic}", file=sys.stderr)
    except RuntimeError:
        pass  # The fault is not of a Rust kernel, or this is a forked child.
