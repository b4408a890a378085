"""Runs a Python program with tidegate as PyTorch's CUDA allocator, in its child processes too.

    python -m tidegate [--limit SIZE] train.py [ARGUMENT ...]
    python -m tidegate [--limit SIZE] -m module [ARGUMENT ...]
    torchrun --nproc-per-node 8 -m tidegate train.py

SIZE is the most that may be held on each device, in each process: a number of bytes, or a size such as 512MiB,
1.5GiB or 8GB.
"""

import os
import re
import sys
from fractions import Fraction
from importlib.metadata import entry_points
from pathlib import Path

from tidegate import _checked_limit, _conflicting_setting

_PREFIXES = "KMGTPE"
_SIZE = re.compile(rf"([0-9]+(?:\.[0-9]*)?(?:E[+-]?[0-9]{{1,3}})?)([{_PREFIXES}]?)(I?)(B?)")


def parse_size(text: str) -> int:
    """The nearest number of bytes. It takes what the `tidegate` command does, and refuses in the same words."""
    # Spaces and underscores may come anywhere before the unit.
    match = _SIZE.fullmatch(re.sub(r"(?<![A-Z])[ _]", "", text.strip().upper()))
    if not match:
        raise ValueError("expected a number of bytes, or a size such as 512MiB, 1.5GiB or 8GB")
    number, prefix, is_binary, has_b = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    size = int(Fraction(number) * (1024 if is_binary else 1000) ** power + Fraction(1, 2))
    if size >= 2**64:
        raise ValueError("that is more bytes than 64 bits can count")
    if prefix and not (is_binary or has_b):
        raise ValueError("write the unit in full: GiB counts in 1024s, and GB in 1000s")
    return size


def main(arguments: list[str]) -> str | int:
    environment = dict(os.environ)
    if arguments and arguments[0].startswith("--limit="):
        arguments = [*arguments[0].split("=", 1), *arguments[1:]]
    if arguments[:1] == ["--limit"]:
        limit, arguments = "".join(arguments[1:2]), arguments[2:]
        try:
            environment["TIDEGATE_LIMIT"] = str(_checked_limit(parse_size(limit)))
        except ValueError as error:
            return f"tidegate: invalid value {limit!r} for --limit: {error}"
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
