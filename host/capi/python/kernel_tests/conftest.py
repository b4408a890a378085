"""The real extension, on real kernel crates. With --gpu, each test that takes a framework also runs on the card."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).parents[4]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu", action="store_true", help="also run the tests that need a GPU, CuPy and Triton")


def pytest_configure(config: pytest.Config) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    if "TIDEGATE_EXTENSION" not in os.environ:
        command = ["cargo", "build", "--package=tidegate-python", "--message-format=json-render-diagnostics"]
        command += ["--features=cuda"] if config.getoption("gpu") else []
        output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
        artifacts = (path for line in output.splitlines() for path in json.loads(line).get("filenames", []))
        os.environ["TIDEGATE_EXTENSION"] = next(path for path in artifacts if path.endswith("libtidegate_python.so"))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not item.config.getoption("gpu"):
        pytest.skip("needs a GPU, and --gpu")


def on_gpu(name: str) -> Any:
    return pytest.param(name, marks=pytest.mark.gpu)


@pytest.fixture(scope="session")
def kernels() -> Any:
    import tidegate

    return tidegate.load(ROOT / "tests/kernel_crates/python")


@pytest.fixture(params=["cpu", on_gpu("cuda")])
def device(request: pytest.FixtureRequest) -> str:
    """One of PyTorch's."""
    return request.param


@pytest.fixture(params=["numpy", "cpu", on_gpu("cuda"), on_gpu("cupy")])
def array(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Makes an array of one framework, from what `numpy.array` takes."""
    import numpy

    def make(elements: Any, dtype: Any = None) -> Any:
        elements = numpy.array(elements, dtype)
        if request.param == "numpy":
            return elements
        if request.param == "cupy":
            import cupy

            return cupy.asarray(elements)
        import torch

        return torch.from_numpy(elements).to(request.param)

    return make
