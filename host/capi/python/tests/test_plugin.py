"""`install` and `stats` over the pluggable hooks, and `--limit`, with no GPU and no PyTorch."""

import ctypes
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

import tidegate
from tidegate.__main__ import main, parse_size

MIB = 2**20

pytestmark = pytest.mark.filterwarnings("ignore:tidegate runs without")
with_gpu = pytest.mark.usefixtures("library")


@with_gpu
def test_statistics_follow_what_pytorch_allocates_and_frees(torch: SimpleNamespace) -> None:
    tidegate.install()
    block = torch.allocator.alloc(100 * MIB, 0, None)
    assert tidegate.stats().live_bytes == 100 * MIB

    torch.allocator.free(block, 100 * MIB, 0, None)
    stats = tidegate.stats(0)
    assert (stats.live_bytes, stats.peak_live_bytes, stats.limit_bytes) == (0, 100 * MIB, None)
    assert stats.peak_held_bytes >= stats.held_bytes >= 100 * MIB

    tidegate.reset_peaks()
    assert tidegate.stats().peak_live_bytes == 0


@with_gpu
def test_emptying_the_cache_gives_the_memory_back(torch: SimpleNamespace) -> None:
    tidegate.install()
    torch.allocator.free(torch.allocator.alloc(MIB, 0, None), MIB, 0, None)
    assert tidegate.stats().held_bytes > 0
    torch.allocator.empty_cache()
    assert tidegate.stats().held_bytes == 0


def test_record_stream_reaches_the_library(torch: SimpleNamespace, library: ctypes.CDLL) -> None:
    tidegate.install()
    torch.allocator.record_stream(0x1234, None)
    assert b"0x1234 is not inside a live block" in library.tidegate_last_error()


@with_gpu
def test_a_memory_fraction_replaces_the_limit(torch: SimpleNamespace) -> None:
    tidegate.install(limit=5 * 2**30 + 1)
    assert tidegate.stats().limit_bytes == 5 * 2**30 + 1
    torch.allocator.set_memory_fraction(0.25, 0)
    quarter = tidegate.stats().limit_bytes
    torch.allocator.set_memory_fraction(0.5, 0)
    assert tidegate.stats().limit_bytes == 2 * quarter


def test_only_pytorchs_own_streams_are_vouched_for_and_each_once(torch: SimpleNamespace, library: Any) -> None:
    calls: list[int] = []
    statuses = iter([2, 0])

    def vouch(_device: int, handle: int) -> int:
        calls.append(handle)
        return next(statuses)

    library.tidegate_vouch_for_stream = vouch
    tidegate.install()
    for stream_id, handle in [(0, 0), (0x7000, 0x7000), (3, 0x5000), (3, 0x5000), (3, 0x5000)]:
        assert torch.cuda.Stream(stream_id, handle).cuda_stream == handle
    assert calls == [0x5000, 0x5000], "the first call was refused"


@with_gpu
def test_headroom_is_kept_free(torch: SimpleNamespace) -> None:
    tidegate.install()
    torch.allocator.free(torch.allocator.alloc(100 * MIB, 0, None), 100 * MIB, 0, None)
    tidegate.set_headroom(2**50)
    held = tidegate.stats().held_bytes
    tidegate.set_headroom(0)
    assert held == 0
    with pytest.raises(ValueError, match="headroom must be"):
        tidegate.set_headroom(-1)


@with_gpu
def test_installing_too_late_says_so(torch: SimpleNamespace) -> None:
    torch.has_used_cuda = True
    with pytest.raises(RuntimeError, match="too late"):
        tidegate.install()
    with pytest.raises(RuntimeError, match="not installed"):
        tidegate.stats()


@with_gpu
def test_installing_twice_says_so_and_keeps_the_first_limit() -> None:
    tidegate.install(limit=512 * MIB)
    with pytest.raises(RuntimeError, match="installed already"):
        tidegate.install(limit=256 * MIB)
    assert tidegate.stats().limit_bytes == 512 * MIB


@with_gpu
@pytest.mark.parametrize(
    ("limit", "error"),
    [("8GiB", TypeError), (0.5, TypeError), (True, TypeError), (0, ValueError), (-1, ValueError), (2**64, ValueError)],
)
def test_a_bad_limit_is_refused_and_installs_nothing(
    torch: SimpleNamespace, limit: Any, error: type[Exception]
) -> None:
    with pytest.raises(error, match=f"limit .*{limit}"):
        tidegate.install(limit)
    assert torch.allocator is None


@with_gpu
@pytest.mark.parametrize(("device", "error"), [(-1, RuntimeError), (3, RuntimeError), (2**32, ValueError)])
def test_statistics_of_a_device_that_does_not_exist_are_refused(device: int, error: type[Exception]) -> None:
    tidegate.install()
    with pytest.raises(error, match=str(device)):
        tidegate.stats(device)


def test_simulated_memory_is_never_given_to_pytorch(torch: SimpleNamespace) -> None:
    with pytest.raises(RuntimeError, match="simulated memory"):
        tidegate.install()
    assert torch.allocator is None


def test_a_pytorch_without_cuda_is_refused(torch: SimpleNamespace) -> None:
    torch.version.cuda = None
    with pytest.raises(RuntimeError, match="PyTorch with CUDA"):
        tidegate.install()


@pytest.mark.usefixtures("torch")
def test_a_library_that_does_not_load_is_named(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("TIDEGATE_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(RuntimeError, match=r"could not load .*absent\.so"):
        tidegate.install()


def test_gb_is_decimal_gib_is_binary_and_plain_counts_are_exact_beyond_what_a_float_holds() -> None:
    texts = ["8GB", "8GiB", "1.5 mib", "9007199254740993"]
    assert list(map(parse_size, texts)) == [8 * 10**9, 8 << 30, 3 << 19, 2**53 + 1]


@pytest.mark.parametrize(
    ("limit", "words"),
    [("8G", "write the unit in full"), ("lots", "such as 512MiB"), ("16EiB", "64 bits"), ("0GiB", "must be from 1")],
)
def test_a_bad_limit_on_the_command_line_is_refused_with_advice(limit: str, words: str) -> None:
    assert words in str(main([f"--limit={limit}", "train.py"]))
