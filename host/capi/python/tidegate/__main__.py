"""Runs a Python program with tidegate as PyTorch's CUDA allocator, in its child processes too.

    python -m tidegate [--limit BYTES] train.py [ARGUMENT ...]
    python -m tidegate [--limit BYTES] -m module [ARGUMENT ...]
    torchrun --nproc-per-node 8 -m tidegate train.py

BYTES is the most that may be held on each device, in each process.
"""

import os
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path

from tidegate import _conflicting_setting


def main(arguments: list[str]) -> str | int:
    environment = dict(os.environ)
    if arguments and arguments[0].startswith("--limit="):
        arguments = [*arguments[0].split("=", 1), *arguments[1:]]
    if arguments[:1] == ["--limit"]:
        limit, arguments = "".join(arguments[1:2]), arguments[2:]
        if not (limit.isdecimal() and 0 < int(limit) < 2**63):
            return f"tidegate: --limit takes a whole number of bytes, such as {20 * 2**30}; not {limit!r}"
        environment["TIDEGATE_LIMIT"] = limit
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if not arguments:
        return f"tidegate: there is no program to run.\n\n{__doc__}"
    if environment.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "tidegate: unset TORCH_DEVICE_BACKEND_AUTOLOAD, or call tidegate.install() in the program"
    if not entry_points(group="torch.backends", name="tidegate"):
        return (
            "tidegate: PyTorch cannot find this package; install it with pip, or call tidegate.install() in the program"
        )
    if conflict := _conflicting_setting():
        return conflict

    # The package's entry point reads this. So tidegate is installed no sooner than the program imports PyTorch, and
    # only in the processes that do.
    environment["TIDEGATE_AUTOLOAD"] = "1"
    # `-m` looks in the working folder, and a script does not.
    if (folder := Path(__file__).parents[1]) == Path.cwd():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(folder)]))
    # Python's own options came before `-m tidegate`, and may share a word with that `m`.
    options = [re.sub(r"^(-[bBdEIOPqsSuv]*)m$", r"\1", option) for option in sys.orig_argv[1 : -len(sys.argv)]]
    options = [option for option in options if option != "-"]
    os.execve(sys.executable, [sys.executable, *options, *arguments], environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
