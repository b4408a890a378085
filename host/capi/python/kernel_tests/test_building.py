"""Building a crate, its cache, and shipping it."""

import os
import shutil
from pathlib import Path

import numpy
import pytest

import tidegate
from kernel_support import CRATE, ROOT, python

pytestmark = pytest.mark.builds


def write_crate(folder: Path, body: str) -> Path:
    (folder / "src").mkdir(parents=True, exist_ok=True)
    dependency = f'tidegate-device = {{ path = "{ROOT}/device" }}'
    (folder / "Cargo.toml").write_text(f'[package]\nname = "mine"\nedition = "2024"\n[dependencies]\n{dependency}\n')
    shutil.copy(ROOT / "Cargo.lock", folder)
    kernel = f"#[kernel]\npub fn answer(out: &Cell<u32>) {{ {body} }}"
    (folder / "src/lib.rs").write_text(f"#![forbid(unsafe_code)]\nuse tidegate_device::prelude::*;\n{kernel}\n")
    return folder


def answer_of(kernels: tidegate.Kernels) -> int:
    out = numpy.zeros(1, "uint32")
    kernels.answer[1, 1](out)
    return int(out[0])


def test_an_edit_is_built_and_nothing_else_is(tmp_path: Path) -> None:
    crate = write_crate(tmp_path / "with spaces", "out.set(1)")
    first = tidegate.load(crate)
    assert tidegate.load(crate) is first
    second = tidegate.load(write_crate(crate, "out.set(2)"))
    assert (answer_of(first), answer_of(second)) == (1, 2)


def test_two_crates_of_one_name_are_not_taken_for_each_other(tmp_path: Path) -> None:
    crates = [write_crate(tmp_path / str(number), f"out.set({number})") for number in (1, 2)]
    assert [answer_of(tidegate.load(crate)) for crate in crates * 2] == [1, 2, 1, 2]


def test_features_reach_the_crate() -> None:
    assert [answer_of(tidegate.load(CRATE, features=features)) for features in (None, ["other"], None)] == [42, 7, 42]


def test_a_crate_that_does_not_build_gives_the_compilers_words(tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match=r"no Cargo\.toml"):
        tidegate.load(tmp_path)
    with pytest.raises(tidegate.BuildError, match=r"mismatched types\n.*src/lib.rs:4"):
        tidegate.load(write_crate(tmp_path, "out.set(1.5)"))
    with pytest.raises(tidegate.BuildError, match="unlinked crate `std`"):
        tidegate.build(write_crate(tmp_path, "out.set(std::process::id())"), tmp_path / "built")
    assert not (tmp_path / "built").exists()


def test_code_for_a_gpu_is_never_of_other_sources_than_were_loaded(tmp_path: Path) -> None:
    crate = tidegate._build.Crate.at(write_crate(tmp_path, "out.set(3)"), None)
    library = crate.library()
    write_crate(tmp_path, "out.set(4)")
    with pytest.raises(tidegate.BuildError, match="has changed since it was loaded"):
        crate.ptx(library, ["compute_75"])
    assert [file.name for file in library.parent.iterdir()] == ["kernels.so"]


def test_a_built_crate_loads_with_no_rust_and_no_cache(tmp_path: Path) -> None:
    tidegate.build(write_crate(tmp_path / "crate", "out.set(5)"), tmp_path / "built")
    shutil.rmtree(tmp_path / "crate")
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
