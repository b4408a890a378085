"""Loading a kernel crate."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tidegate import _build, _native


class Kernels:
    """A crate's kernels. Each is an attribute, and so is each instance of a generic one, as in `scale_f32_4`."""

    def __init__(self, library: Path, find_ptx: Callable[[int, int], Path]) -> None:
        vars(self).update(_native.open_library(library, find_ptx))

    def __getattr__(self, name: str) -> _native.Kernel:
        raise AttributeError(f"the crate has no kernel called `{name}`; it has {', '.join(vars(self)) or 'none'}")

    def __repr__(self) -> str:
        return f"<kernels {', '.join(vars(self))}>"


def load(
    path: str | os.PathLike[str], *, features: Sequence[str] | None = None, architectures: Sequence[str] | None = None
) -> Kernels:
    """The kernels of the crate in this folder, or of a folder that `build` wrote.

    A crate is built for the host now, unless the cache has it as it is, and for a GPU at the first launch there.
    `features` replace its default ones. `architectures`, such as `["compute_89"]`, replace the one that suits the card.

    Raises `BuildError` with the compiler's errors, and `FileNotFoundError` if the folder has neither.
    """
    built = Path(path, _build.LIBRARY)
    if built.is_file() and not Path(path, "Cargo.toml").exists():
        if features is not None or architectures is not None:
            raise ValueError(f"{path} is built already, so its features and architectures cannot be chosen")
        status = built.stat()
        return _load_built(built.resolve(), (status.st_ino, status.st_mtime_ns))
    crate = _build.Crate.at(path, features)
    return _load_crate(crate, crate.library(), None if architectures is None else tuple(architectures))


@functools.cache
def _load_crate(crate: _build.Crate, library: Path, architectures: tuple[str, ...] | None) -> Kernels:
    return Kernels(library, lambda *card: crate.ptx(library, architectures or [_build.architecture_for(*card)]))


_versions: dict[Path, tuple[int, int]] = {}


@functools.cache
def _load_built(library: Path, version: tuple[int, int]) -> Kernels:
    # The system's loader knows a library by its path, and would give the old one again.
    if _versions.setdefault(library, version) != version:
        raise RuntimeError(f"{library.parent} has been built again since this process loaded it; start another")

    def find_ptx(major: int, minor: int) -> Path:
        if not library.with_name(_build.PTX).exists():
            raise RuntimeError(f"{library.parent} was built with no architectures, so it has no code for a GPU")
        return library.with_name(_build.PTX)

    return Kernels(library, find_ptx)


@contextlib.contextmanager
def simulation(*, seed: int = 0, multiprocessors: int = 1, strict: bool = False) -> Iterator[None]:
    """Sets up the simulated device for this thread's calls meanwhile.

    `seed` picks the order of blocks and threads. More `multiprocessors` keep more blocks resident. `strict` also
    reports a result that depends on a shuffle from a lane outside its mask.
    """
    outer = _native.set_simulation((seed, multiprocessors, strict))
    try:
        yield
    finally:
        _native.set_simulation(outer)
