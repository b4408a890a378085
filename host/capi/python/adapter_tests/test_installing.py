"""Building the adapter, doing without it, and `python -m tidegate`."""

import importlib.metadata
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import tomllib

import tidegate
from check_headers import check_headers
from support import GIB, block, python, torch
from tidegate.__main__ import parse_size

pytestmark = pytest.mark.without_tidegate

SCRIPT = """
import os, sys
assert "torch" not in sys.modules
import torch, tidegate

def report(who):
    torch.empty(1, device="cuda")
    os.write(1, f"{who} {torch.cuda.get_allocator_backend()} {tidegate.stats().limit_bytes}\\n".encode())

if __name__ == "__main__":
    report(" ".join([os.environ.get("RANK", "main"), *sys.argv[1:]]))
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(report)
        tidegate.install(limit=2**31)
        report("again")
        sys.exit(3)
"""


def test_the_adapter_compiles_with_no_warning_and_declares_what_pytorch_does() -> None:
    assert check_headers(Path(torch.__file__).parent, torch.__version__) == 0


def test_the_adapter_is_compiled_once_and_installing_does_not_initialise_cuda() -> None:
    assert python("-W", "error", "-c", "import tidegate; tidegate.install()").returncode == 0
    os.environ["CXX"] = "false"
    tidegate.install()
    assert (torch.cuda.get_allocator_backend(), torch.cuda.is_initialized()) == ("tidegate", False)


def test_installing_too_late_says_so_and_changes_nothing() -> None:
    block(1)
    with pytest.raises(RuntimeError, match="too late"):
        tidegate.install()
    assert (torch.cuda.get_allocator_backend(), torch.accelerator.max_memory_allocated()) == ("native", 512)


@pytest.mark.parametrize(
    ("compiler", "version", "cause"),
    [
        ("no-such-compiler", "2.11.0", "there is no no-such-compiler"),
        ("false", "2.11.0", "did not compile"),
        ("c++", "2.10.0", "for PyTorch 2.11 to 2.16, and this is 2.10.0"),
        ("c++", "2.17.0a0+git1234", "this is 2.17.0"),
    ],
)
def test_without_the_adapter_it_warns_once_and_uses_the_hooks(
    tmp_path: Path, compiler: str, version: str, cause: str
) -> None:
    os.environ.update(CXX=compiler, XDG_CACHE_HOME=str(tmp_path))
    torch.__version__ = version
    with warnings.catch_warnings(record=True, action="always") as caught:
        tidegate.install(limit=GIB)
        kept = block(1000)
    (warning,) = (str(warning.message) for warning in caught)
    assert cause in warning
    assert "CUDA graphs" in warning
    assert (torch.cuda.get_allocator_backend(), tidegate.stats().live_bytes) == ("pluggable", kept.nbytes)
    with pytest.raises(RuntimeError, match="being captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        block(1000)


def test_a_script_and_its_children_run_unedited(tmp_path: Path) -> None:
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run = python("-um", "tidegate", "--limit", "1GiB", script, "--spawn", "--limit")
    expected = [f"main --spawn --limit tidegate {GIB}", f"0 tidegate {GIB}", f"again tidegate {2 * GIB}"]
    assert (run.returncode, run.stdout.splitlines()) == (3, expected), run.stderr


@pytest.mark.parametrize("is_outside", [True, False])
def test_each_rank_of_torchrun_has_it(tmp_path: Path, is_outside: bool) -> None:
    (script := tmp_path / "train.py").write_text(SCRIPT)
    ours, torchrun = ["-m", "tidegate"], ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = python(*(ours + torchrun if is_outside else torchrun + ours), script)
    assert sorted(run.stdout.splitlines()) == ["0 tidegate None", "1 tidegate None"], run.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no program"),
        (["--limit", "8G", "train.py"], "'8G' for --limit: write the unit in full"),
        (["--limit"], "'' for --limit"),
        (["absent.py"], "absent.py"),
    ],
)
def test_a_bad_command_line_is_refused_with_the_cause(arguments: list[str], words: str) -> None:
    run = python("-m", "tidegate", *arguments)
    assert run.returncode != 0
    assert words in run.stderr


def test_a_limit_is_read_as_the_command_reads_it(tmp_path: Path) -> None:
    (trace := tmp_path / "trace.csv").write_text("op,id,size\nalloc,1,1\n")
    os.environ["TIDEGATE_DEVICE"] = "sim"
    good = ["512MiB", "1.5GiB", "8GB", " 8 gb ", "8Gi", "4_000_000", "5e6", "3000000.5B", "7.MB", "1EB", "2.5e-3TiB"]
    for text in [*good, "8G", "8m", "1e", "", "1,024", ".5GB", "GiB", "8G B", "8GiBs", "16EiB", "99E", "\uff18GB"]:
        command = [os.environ["TIDEGATE_BIN"], "replay", trace, f"--limit={text}"]
        replay = subprocess.run(command, capture_output=True, text=True)
        if text in good:
            assert f"({parse_size(text):,} bytes)" in replay.stdout, text
        else:
            with pytest.raises(ValueError, match=r"bytes|unit") as refusal:
                parse_size(text)
            assert str(refusal.value) in replay.stderr, text


def test_a_child_with_a_python_path_of_its_own_has_it_too(tmp_path: Path) -> None:
    (script := tmp_path / "train.py").write_text(SCRIPT)
    path = os.pathsep.join([str(tmp_path), str(Path(tidegate.__file__).parents[1])])
    parent = f"import os, sys; os.environ['PYTHONPATH'] = '{path}'; os.system(sys.executable + ' {script}')"
    run = python("-m", "tidegate", "--limit", GIB, "-c", parent)
    assert run.stdout == f"main tidegate {GIB}\n", run.stderr


def test_the_wheel_has_the_entry_point_that_a_checkout_has() -> None:
    project = tomllib.loads((Path(tidegate.__file__).parents[2] / "pyproject.toml").read_text())["project"]
    found = {entry.name: entry.value for entry in importlib.metadata.entry_points(group="torch.backends")}
    assert project["entry-points"]["torch.backends"] == found


def test_a_copy_of_the_package_with_no_entry_point_refuses_to_launch(tmp_path: Path) -> None:
    shutil.copytree(Path(tidegate.__file__).parent, tmp_path / "tidegate")
    run = python("-m", "tidegate", "-c", "import torch", PYTHONPATH=str(tmp_path))
    assert (run.returncode, "install it with pip" in run.stderr) == (1, True)
