"""The ready-made operations, beside NumPy's and PyTorch's."""

from collections.abc import Callable
from typing import Any

import numpy
import pytest
import torch

from kernel_support import on_host
from tidegate import ops

Make = Callable[..., Any]
SCALARS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64"]
random = numpy.random.default_rng(0)


@pytest.mark.parametrize("dtype", SCALARS)
def test_scans_and_sorts_agree_with_numpy(array: Make, dtype: str) -> None:
    x = (random.integers(0, 60, (3, 700)) * (random.random((3, 700)) < 0.01)).astype(dtype)
    flat, items = x.ravel(), array(x)
    assert on_host(ops.reduce(items)) == x.sum(dtype=dtype)
    assert on_host(ops.reduce(items, "max")) == x.max()
    assert (on_host(ops.scan(items)).ravel() == flat.cumsum(dtype=dtype)).all()
    assert on_host(ops.histogram(items, 0, 10, 5)).tolist() == [((x // 10) == nth).sum() for nth in range(5)]

    kept, count = ops.select(items, low=1, high=30)
    assert on_host(kept[:count]).tolist() == flat[(flat >= 1) & (flat < 30)].tolist()
    best, indices = ops.top_k(items, 4)
    assert (on_host(best) == numpy.sort(x)[:, :-5:-1]).all()
    assert (numpy.take_along_axis(x, on_host(indices), 1) == on_host(best)).all()

    places = array(numpy.tile(numpy.arange(700), (3, 1)))
    ops.sort(items, places)
    assert (on_host(places) == x.argsort(kind="stable")).all()
    assert (on_host(items) == numpy.sort(x)).all()


def test_their_options_do_what_they_say(array: Make) -> None:
    x = array([5, -1, 9, 2], "int32")
    assert on_host(ops.scan(x, exclusive=True, segments=array([0, 0, 1, 1], "int32"))).tolist() == [0, 5, 0, 9]
    assert on_host(ops.scan(x, "min")).tolist() == [5, -1, -1, -1]
    assert on_host(ops.top_k(x, 1, largest=False)[1]).tolist() == [1]
    kept, rest, count = ops.partition(x, x > 2)
    assert (on_host(kept[:count]).tolist(), on_host(rest[: 4 - count]).tolist()) == ([5, 9], [-1, 2])
    ops.sort(x, descending=True)
    assert on_host(x).tolist() == [9, 5, 2, -1]
    assert on_host(ops.reduce(x[:0])) == 0


@pytest.mark.gpu
def test_a_large_sort_leaves_its_scratch_with_pytorch() -> None:
    x = torch.randn(1 << 28, device="cuda")
    expected, before = x.sort().values, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ops.sort(x)
    assert torch.cuda.max_memory_allocated() - x.nbytes > torch.cuda.memory_allocated() == before
    assert torch.equal(x, expected)


def test_a_product_takes_any_strides_and_shares_an_operand_across_a_batch(array: Make) -> None:
    a, b = random.integers(-3, 4, (2, 33, 50)).astype("float16"), random.integers(-3, 4, (21, 50)).astype("float16")
    assert (on_host(ops.matmul(array(a), array(b).T)) == a @ b.T).all()
    out = array(numpy.zeros((21, 33)), "float32")
    ops.matmul(array(a)[1], array(b).T, out=out.T)
    assert (on_host(out) == b @ a[1].T).all()


def test_a_product_of_float8_has_scales(device: str) -> None:
    a, b = (torch.randint(-3, 4, (rows, 64), device=device).float() for rows in (5, 16))
    rows, columns = torch.tensor([0.5], device=device), 2.0 ** torch.arange(-8, 8, device=device)
    narrow = [it.to(torch.float8_e4m3fn) for it in (a, b)]
    found = ops.matmul(narrow[0], narrow[1].T, row_scales=rows, column_scales=columns)
    assert torch.equal(found, (a @ b.T * rows * columns).bfloat16())


def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Causal attention, in float32, in which the last query sees every key."""
    seen = torch.ones(queries.shape[-2], keys.shape[-2], device=keys.device).tril(keys.shape[-2] - queries.shape[-2])
    wide = (it.float() for it in (queries, keys, values))
    return torch.nn.functional.scaled_dot_product_attention(*wide, seen.bool(), enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_agrees_with_pytorch_on_plain_ragged_and_paged_keys(device: str, dtype: torch.dtype) -> None:
    queries = torch.randn(2, 20, 4, 64, device=device, dtype=dtype).transpose(1, 2)
    keys, values = torch.randn(2, 2, 2, 48, 64, device=device, dtype=dtype)
    lengths, close = [48, 25], {"rtol": 0.02, "atol": 0.02}
    plain = ops.attention(queries, keys, values, causal=True)
    torch.testing.assert_close(plain.float(), attend(queries, keys, values), **close)

    def numbers(*given: Any) -> torch.Tensor:
        return torch.tensor(given, dtype=torch.int32, device=device)

    cut = [[it[nth, :, :length] for nth, length in enumerate(lengths)] for it in (keys, values)]
    expected = torch.stack([attend(*each) for each in zip(queries, *cut, strict=True)])
    ragged = ops.attention(queries, *(torch.cat(it, 1) for it in cut), causal=True, key_starts=numbers(0, 48, 73))
    torch.testing.assert_close(ragged.float(), expected, **close)

    pages = [it.unflatten(2, (3, 16)).transpose(1, 2).flatten(0, 1).flip(0) for it in (keys, values)]
    paged = ops.attention(
        queries, *pages, causal=True, page_tables=numbers([5, 4, 3], [2, 1, -1]), lengths=numbers(48, 25)
    )
    torch.testing.assert_close(paged.float(), expected, **close)


def test_attention_gives_its_log_sums(device: str) -> None:
    x, log_sums = torch.randn(1, 2, 9, 128, device=device).half(), torch.empty(1, 2, 9, device=device)
    ops.attention(x, x, x, scale=0.01, log_sums=log_sums)
    torch.testing.assert_close(log_sums, (x.float() @ x.float().mT * 0.01).logsumexp(-1), rtol=1e-3, atol=1e-3)


def test_a_page_beyond_the_cache_is_a_bug_and_not_a_read() -> None:
    import tidegate

    queries, pages = numpy.zeros((1, 1, 1, 64), "float16"), numpy.zeros((2, 1, 16, 64), "float16")
    with pytest.raises(tidegate.KernelError, match="page 2"):
        ops.attention(queries, pages, pages, page_tables=numpy.int32([[2]]), lengths=numpy.int32([1]))


def test_a_mistake_names_its_parameter(array: Make) -> None:
    x, half = array([[1, 2], [3, 4]], "float32"), array(numpy.zeros((1, 1, 2, 32)), "float16")
    for call, error, message in [
        (lambda: ops.matmul(x, x), TypeError, "`a` of `matmul` takes elements of float16 or bfloat16"),
        (lambda: ops.matmul(half, x), TypeError, "`b` of `matmul` takes elements of float16, not"),
        (lambda: ops.matmul(half, half), ValueError, "32"),
        (lambda: ops.attention(half, half, half), ValueError, "heads of 64 or 128"),
        (
            lambda: ops.attention(half, half, half, out=half),
            ValueError,
            "`out` of `attention` is written, and overlaps",
        ),
        (lambda: ops.scan(x.T), ValueError, "`items` of `scan` must be contiguous"),
        (lambda: ops.reduce([1]), TypeError, "`items` of `reduce`"),
        (lambda: ops.reduce(x, "mean"), ValueError, "'mean'"),
        (lambda: ops.select(x), TypeError, "either `flags`, or bounds"),
        (lambda: ops.select(array([1], "uint8"), low=-1), ValueError, "`low` of `select`"),
        (lambda: ops.sort(x, x[0]), ValueError, "`values` of `sort` has the shape"),
        (lambda: ops.select(x, (x > 2).reshape(4, 1)), ValueError, "`flags` of `select` has the shape"),
        (lambda: ops.attention(half, half, half, log_sums=x[0]), ValueError, "`log_sums` of `attention` has the shape"),
        (lambda: ops.attention(half, half, half, page_tables=x, lengths=x[0, :1]), ValueError, "`page_tables`.*shape"),
        (lambda: ops.histogram(half, 0, 0.3, 9), ValueError, "`width` of `histogram` is 0.3, which `f16` cannot hold"),
        (lambda: ops.top_k(x, 3), ValueError, "3"),
    ]:
        with pytest.raises(error, match=message):
            call()
