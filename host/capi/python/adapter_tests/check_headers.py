"""Compiles the adapter against a PyTorch of which only the headers need be at hand, and fails on any warning.

check_headers.py TORCH_FOLDER VERSION
"""

import os
import subprocess
import sys
from pathlib import Path

from tidegate import _adapter


def check_headers(torch_home: Path, version: str) -> int:
    """The compiler's exit status."""
    declarations = Path(__file__).with_name("declarations.cpp")
    # PyTorch's own declarations need headers that only a toolkit is sure to have.
    toolkit = Path(os.environ.get("CUDA_LIBRARY_PATH") or "/usr/local/cuda")
    headers = [f"-idirafter{folder}" for folder in toolkit.glob("targets/*/include")]
    strictly = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    return subprocess.run([*_adapter.command(torch_home, version), declarations, *headers, *strictly]).returncode


if __name__ == "__main__":
    sys.exit(check_headers(Path(sys.argv[1]), sys.argv[2]))
