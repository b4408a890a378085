"""The real PyTorch, adapter and library, over a stand-in for CUDA. Each test has a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tidegate import _adapter

HERE = Path(__file__).parent
ROOT = HERE.parents[3]


def build() -> dict[str, str]:
    """The workspace's artifacts by name. One build serves the libraries and the command, so they share their crates."""
    command = ["cargo", "build", "--features=cuda", "--message-format=json-render-diagnostics"]
    command += [f"--package=tidegate-{name}" for name in ("capi", "cli", "python")]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {Path(path).name: path for line in output.splitlines() for path in json.loads(line).get("filenames", [])}


def pytest_configure(config: pytest.Config) -> None:
    folder = Path(tempfile.mkdtemp())
    config.add_cleanup(partial(shutil.rmtree, folder))
    idle, stand_in = folder / "libidle.so", folder / "libcuda.so.1"
    idle_source = ROOT / "benches/profile/idle_driver.rs"
    subprocess.run(["rustc", "--edition=2024", "--crate-type=cdylib", idle_source, "-o", idle], check=True)
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1,-Bsymbolic,--no-as-needed"]
    headers = [f"-isystem{headers}" for headers in _adapter.cuda_headers()]
    subprocess.run(["cc", *flags, *headers, HERE / "stand_in.c", idle, "-o", stand_in], check=True)

    # PyTorch may have been installed with no bytecode. Without this, each new interpreter would compile it again.
    sys.pycache_prefix, sys.dont_write_bytecode = str(folder / "bytecode"), False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    # The adapter is compiled anew, but a kernel crate takes too long for that.
    kernels = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tidegate/kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "cache/tidegate").mkdir(parents=True)
    (folder / "cache/tidegate/kernels").symlink_to(kernels)

    artifacts = build()
    os.environ.pop("TIDEGATE_DEVICE", None)
    os.environ.update(
        PYTHONPYCACHEPREFIX=sys.pycache_prefix,
        TIDEGATE_BIN=str(shutil.copy(artifacts["tidegate"], folder)),
        TIDEGATE_LIBRARY=str(shutil.copy(artifacts["libtidegate_capi.so"], folder)),
        TIDEGATE_EXTENSION=str(shutil.copy(artifacts["libtidegate_python.so"], folder)),
        XDG_CACHE_HOME=str(folder / "cache"),
        PYTHONPATH=os.pathsep.join([str(HERE), str(HERE.parent)]),
        STAND_IN=str(stand_in),
        LD_LIBRARY_PATH=str(folder),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool:
    import support

    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    is_bare = pyfuncitem.get_closest_marker("without_tidegate") is not None
    support.in_child(partial(pyfuncitem.obj, **arguments), with_tidegate=not is_bare)
    return True
