"""The real PyTorch, adapter and library, over a stand-in for CUDA. Each test has a process of its own."""

import json
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tidegate import _adapter

HERE = Path(__file__).parent
ROOT = HERE.parents[3]


def built(name: str, *arguments: str) -> Path:
    build = ["cargo", "build", *arguments, "--message-format=json-render-diagnostics"]
    output = subprocess.run(build, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    artifacts = (Path(path) for line in output.splitlines() for path in json.loads(line).get("filenames", []))
    return next(path for path in artifacts if path.name == name)


def pytest_configure(config: pytest.Config) -> None:
    folder = Path(tempfile.mkdtemp())
    config.add_cleanup(partial(shutil.rmtree, folder))
    idle, stand_in = folder / "libidle.so", folder / "libcuda.so.1"
    idle_source = ROOT / "benches/profile/idle_driver.rs"
    subprocess.run(["rustc", "--edition=2024", "--crate-type=cdylib", idle_source, "-o", idle], check=True)
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1,-Bsymbolic,--no-as-needed"]
    headers = [f"-isystem{headers}" for headers in _adapter.cuda_headers()]
    subprocess.run(["cc", *flags, *headers, HERE / "stand_in.c", idle, "-o", stand_in], check=True)

    os.environ.pop("TIDEGATE_DEVICE", None)
    os.environ.update(
        TIDEGATE_BIN=str(shutil.copy(built("tidegate", "--package=tidegate-cli", "--features=cuda"), folder)),
        TIDEGATE_LIBRARY=str(built("libtidegate_capi.so", "--package=tidegate-capi", "--features=cuda")),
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
