"""Builds a kernel crate: into a shared library for its signatures and the simulated device, and into PTX for a GPU.

Cargo decides when the library is stale. The cache keeps each by a hash of its bytes, which cover its sources, and keeps
the PTX beside it.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

LIBRARY, PTX, MACHINE_CODE = "kernels.so", "kernels.ptx", "kernels.cubins"

# For each compute capability, the code that a card of that or a later one gets. Hopper has its own.
_PORTABLE = {(7, 5): "compute_75", (8, 0): "compute_80", (9, 0): "compute_90"}
_HOPPER = "compute_90a"
# The simulated device catches a kernel's panic.
_PROFILE = ["inherits='release'", "panic='unwind'", "lto=false", "debug=false", "strip=true"]
_COMPILE_PTX = "import json, sys; from tidegate import _native; _native.compile_ptx(*json.loads(sys.argv[1]))"


class BuildError(RuntimeError):
    """A kernel crate did not build. The message has the compiler's errors."""


def build(
    crate: str | os.PathLike[str],
    into: str | os.PathLike[str],
    *,
    features: Sequence[str] | None = None,
    architectures: Sequence[str] | None = None,
) -> None:
    """Builds a kernel crate into a folder that `load` takes on a machine with no Rust.

    By default it has code for every card. With no `architectures` it has none, and runs only on the simulated device.
    The other arguments are as for `load`.
    """
    source, into = Crate.at(crate, features), Path(into)
    library = source.library()
    architectures = [*_PORTABLE.values(), _HOPPER] if architectures is None else architectures
    files = {LIBRARY: library, PTX: None, MACHINE_CODE: None}
    if architectures:
        ptx = source.ptx(library, architectures)
        files.update({PTX: ptx, MACHINE_CODE: ptx.with_name(MACHINE_CODE)})
    into.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        # A process may have the old library mapped, so that must not be written over.
        (into / name).unlink(missing_ok=True)
        if file:
            shutil.copy(file, into / name)


def architecture_for(major: int, minor: int) -> str:
    if (major, minor) == (9, 0):
        return _HOPPER
    return _PORTABLE[max(capability for capability in _PORTABLE if capability <= (major, minor))]


@dataclasses.dataclass(frozen=True)
class Crate:
    folder: Path
    features: tuple[str, ...] | None

    @staticmethod
    def at(folder: str | os.PathLike[str], features: Sequence[str] | None) -> "Crate":
        if isinstance(features, str):
            raise TypeError(f"features is a list of names, such as [{features!r}]")
        if not Path(folder, "Cargo.toml").is_file():
            raise FileNotFoundError(f"there is no kernel crate in {Path(folder).absolute()}: it has no Cargo.toml")
        if not shutil.which("cargo"):
            raise BuildError(
                f"building {folder} needs Rust's cargo on the PATH; or load what tidegate.build made of it"
            )
        return Crate(Path(folder).resolve(), None if features is None else tuple(features))

    def library(self) -> Path:
        """That of the sources as they are now."""
        with self._locked_cache() as cache:
            built = self._cargo(cache)
            kept = cache / _digest(built.read_bytes())
            if not kept.exists():
                with _written_whole(kept) as folder:
                    shutil.copy(built, folder / LIBRARY)
            return kept / LIBRARY

    def ptx(self, library: Path, architectures: Sequence[str]) -> Path:
        """That of the sources which `library` was built from."""
        kept = library.with_name("+".join(architectures))
        if not kept.exists():
            with _written_whole(kept) as folder:
                arguments = json.dumps([str(self.folder), list(architectures), self.features])
                packages = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
                self._run([sys.executable, "-c", _COMPILE_PTX, arguments], OUT_DIR=str(folder), PYTHONPATH=packages)
                if self.library() != library:
                    raise BuildError(f"{self.folder} has changed since it was loaded; load it again")
        return kept / PTX

    @contextlib.contextmanager
    def _locked_cache(self) -> Iterator[Path]:
        """Each crate has its own, since cargo would take two checkouts of one project for each other."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()).absolute()
        cache = home / "tidegate" / "kernels" / f"{self.folder.name}-{_digest(bytes(self.folder))}"
        cache.mkdir(parents=True, exist_ok=True)
        # The ranks of a job all start at once. One builds, and the rest wait for it.
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Backups leave out a folder that has this, and the build for the GPU keeps its own files there.
            (cache / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
            yield cache

    def _cargo(self, cache: Path) -> Path:
        command = ["cargo", "rustc", "--lib", "--crate-type=cdylib", "--message-format=json-render-diagnostics"]
        command += ["--profile=python", *(f"--config=profile.python.{setting}" for setting in _PROFILE)]
        command += [f"--target-dir={cache / 'target'}"]
        if self.features is not None:
            command += ["--no-default-features", f"--features={','.join(self.features)}"]
        output = self._run(command, CARGO_ENCODED_RUSTFLAGS="--cfg=tidegate_library\x1f--cap-lints=allow")
        artifacts = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
        library = [it for it in artifacts if "cdylib" in it.get("target", {}).get("crate_types", [])][-1]
        return Path(library["filenames"][0])

    def _run(self, command: list[str], **environment: str) -> str:
        environment = {**os.environ, **environment}
        outcome = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        if outcome.returncode != 0:
            raise BuildError(f"the kernels in {self.folder} did not build:\n{outcome.stderr}")
        return outcome.stdout


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


@contextlib.contextmanager
def _written_whole(folder: Path) -> Iterator[Path]:
    """A new folder, which becomes `folder` if all goes well and no other process has made that meanwhile."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
        (partial := Path(parent, "partial")).mkdir()
        yield partial
        with contextlib.suppress(*([OSError] if folder.exists() else [])):
            partial.rename(folder)
