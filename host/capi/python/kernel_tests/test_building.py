"""Building a crate, its cache, and shipping it."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy
import pytest

import tidegate
from kernel_support import CRATE, ROOT, python

pytestmark = pytest.mark.builds


@pytest.fixture(scope="module")
def home(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """A crate's first build takes a while, so the tests share a folder for theirs, and its cache."""
    folder = tmp_path_factory.mktemp("with spaces")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def mine(home: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    return home / "mine"


def write_crate(folder: Path, body: str, helper: int = 0) -> Path:
    package = '[package]\nname = "{}"\nedition = "2024"\n[dependencies]\n'.format
    dependencies = f'tidegate-device = {{ path = "{ROOT}/device" }}\nhelper = {{ path = "helper" }}\n'
    kernel = f"#[kernel]\npub fn answer(out: &Cell<u32>) {{ {body} }}"
    for name, text in {
        "Cargo.toml": package("mine") + dependencies,
        "src/lib.rs": f"#![forbid(unsafe_code)]\nuse tidegate_device::prelude::*;\n{kernel}\n",
        "helper/Cargo.toml": package("helper"),
        "helper/src/lib.rs": f"pub fn number() -> u32 {{ {helper} }}",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(ROOT / "Cargo.lock", folder)
    return folder


def answer_of(kernels: tidegate.Kernels) -> int:
    out = numpy.zeros(1, "uint32")
    kernels.answer[1, 1](out)
    return int(out[0])


def test_an_edit_is_built_and_nothing_else_is(mine: Path) -> None:
    crate = write_crate(mine, "out.set(1)")
    first = tidegate.load(crate)
    assert tidegate.load(crate) is first
    second = tidegate.load(write_crate(crate, "out.set(2)"))
    assert (answer_of(first), answer_of(second)) == (1, 2)


def test_two_checkouts_of_one_project_are_not_taken_for_each_other(mine: Path) -> None:
    crates = [
        write_crate(it, "out.set(helper::number())", nth) for nth, it in enumerate([mine, mine.with_name("twin")], 1)
    ]
    assert [answer_of(tidegate.load(crate)) for crate in crates * 2] == [1, 2, 1, 2]


def test_features_reach_the_crate() -> None:
    assert [answer_of(tidegate.load(CRATE, features=features)) for features in (None, ["other"], None)] == [42, 7, 42]


def test_a_crate_that_does_not_build_gives_the_compilers_words(mine: Path, tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match=r"no Cargo\.toml"):
        tidegate.load(tmp_path)
    with pytest.raises(tidegate.BuildError, match=r"mismatched types\n.*src/lib.rs:4"):
        tidegate.load(write_crate(mine, "out.set(1.5)"))
    with pytest.raises(tidegate.BuildError, match="unlinked crate `std`"):
        tidegate.build(write_crate(mine, "out.set(std::process::id())"), tmp_path / "built")
    assert not (tmp_path / "built").exists()


def test_code_for_a_gpu_is_never_of_other_sources_than_were_loaded(mine: Path) -> None:
    crate = tidegate._build.Crate.at(write_crate(mine, "out.set(3)"), None)
    library = crate.library()
    write_crate(mine, "out.set(4)")
    with pytest.raises(tidegate.BuildError, match="has changed since it was loaded"):
        crate.ptx(library, ["compute_75"])
    assert [file.name for file in library.parent.iterdir()] == ["kernels.so"]


def test_a_built_crate_loads_with_no_rust_and_no_cache(mine: Path, tmp_path: Path) -> None:
    tidegate.build(write_crate(mine, "out.set(5)"), tmp_path / "built")
    shutil.rmtree(mine)
    ptx = (tmp_path / "built/kernels.ptx").read_text()
    assert [line.split()[1] for line in ptx.splitlines() if line.startswith(".target")] == [
        f"sm_{number}" for number in (75, 80, 90, "90a")
    ]
    script = "import numpy, tidegate; x = numpy.zeros(1, 'uint32'); tidegate.load('built').answer[1, 1](x); print(x)"
    outcome = python("-c", script, cwd=tmp_path, env={**os.environ, "PATH": "", "XDG_CACHE_HOME": "/dev/null"})
    assert outcome.stdout == "[5]\n", outcome.stderr


def test_a_library_of_another_version_is_refused(tmp_path: Path) -> None:
    tidegate.build(CRATE, tmp_path, architectures=[])
    library = tmp_path / "kernels.so"
    library.write_bytes(library.read_bytes().replace(b"/1\0", b"/0\0"))
    with pytest.raises(ImportError, match=r"built with tidegate-device .*/0, and this package takes .*/1"):
        tidegate.load(tmp_path)
