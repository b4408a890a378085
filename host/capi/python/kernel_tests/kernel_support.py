"""What the tests of kernels share."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy

ROOT = Path(__file__).parents[4]
CRATE = ROOT / "tests/kernel_crates/python"


def on_host(array: Any) -> numpy.ndarray:
    return array.cpu().numpy() if hasattr(array, "cpu") else array.get() if hasattr(array, "get") else array


def python(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options
    )


def line_of_panic() -> int:
    """That of the kernel `positive`."""
    lines = (CRATE / "src/lib.rs").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if "The tests look for this line" in line)
