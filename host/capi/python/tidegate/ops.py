"""Matrix products, attention, scans and sorts, on PyTorch's, CuPy's and NumPy's arrays.

They check their arguments as a kernel does, and run on the simulated device if those are on the CPU. A result is of the
same kind as the inputs. None waits for the GPU, so graphs capture them and `torch.compile` traces them. None has a
gradient, so each refuses a tensor that needs one.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal

from tidegate import _native

__all__ = ["attention", "histogram", "matmul", "partition", "reduce", "scan", "select", "sort", "top_k"]

Array = Any
Reduction = Literal["sum", "min", "max"]

_REDUCTIONS = ("sum", "min", "max")
_MOST_OPTIONS = 2


def matmul(
    a: Array,
    b: Array,
    *,
    out: Array | None = None,
    row_scales: Array | None = None,
    column_scales: Array | None = None,
) -> Array:
    """`a @ b` for float16, bfloat16 or float8, with any strides and up to two dimensions of a batch.

    The result has their type, or bfloat16 for float8. `out` may also be float32. A product of float8 can multiply each
    sum by its row's scale and its column's, which are float32; either may be one scale for all.
    """
    if out is None:
        shapes = [_shape("a", a, "matmul", least=2), _shape("b", b, "matmul", least=2)]
        count = max(len(shape) for shape in shapes)
        left, right = ((1,) * (count - len(shape)) + shape for shape in shapes)
        batch = [theirs if ours == 1 else ours for ours, theirs in zip(left[:-2], right[:-2], strict=True)]
        out = _empty(a, (*batch, left[-2], right[-1]), "bfloat16" if a.dtype.itemsize == 1 else None)
    for parameter, scales in (("row_scales", row_scales), ("column_scales", column_scales)):
        if scales is not None and sum(extent != 1 for extent in _shape(parameter, scales, "matmul")) > 1:
            raise ValueError(f"`{parameter}` of `matmul` is a list, and has the shape {tuple(scales.shape)}")
    _operate("matmul", [a, b, row_scales, column_scales], [out])
    return out


def attention(
    queries: Array,
    keys: Array,
    values: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    query_starts: Array | None = None,
    key_starts: Array | None = None,
    page_tables: Array | None = None,
    lengths: Array | None = None,
    out: Array | None = None,
    log_sums: Array | None = None,
) -> Array:
    """Forward attention, for float16 or bfloat16 of `[sequences, heads, tokens, 64 or 128]`, with any strides.

    The keys may have another length and fewer heads. With `causal`, a sequence's **last** query sees all its keys.
    `scale` is one over the root of a head's size by default. `log_sums` gets each query's log-sum-exp, as float32.

    With `query_starts` or `key_starts`, that side is `[heads, tokens, head]`, with one sequence after another, and the
    starts end with the end of the last. With `page_tables`, the keys and values are `[pages, heads, tokens, head]`;
    each sequence has a row of page numbers there, and its count of keys in `lengths`. All those are int32 or uint32.
    """
    if out is None:
        out = _empty(queries, _shape("queries", queries, "attention", least=2))
        if query_starts is not None:
            out[...] = 0  # Rows of no sequence are not written.
    _check_shape("log_sums", log_sums, "attention", _shape("queries", queries, "attention")[:-1])
    if page_tables is not None and lengths is not None:
        most_pages = _shape("page_tables", page_tables, "attention", least=2)[-1]
        _check_shape("page_tables", page_tables, "attention", (*_shape("lengths", lengths, "attention"), most_pages))
    inputs = [queries, keys, values, query_starts, key_starts, page_tables, lengths]
    _operate("attention", inputs, [out, log_sums], [causal, scale])
    return out


def reduce(items: Array, reduction: Reduction = "sum") -> Array:
    """The sum, least or greatest of all the items, of their type and with no dimensions."""
    _shape("items", items, "reduce")
    out = _empty(items, ())
    _operate("reduce", [items], [out], [_number_of(reduction)])
    return out


def scan(
    items: Array, reduction: Reduction = "sum", *, exclusive: bool = False, segments: Array | None = None
) -> Array:
    """The running sum, least or greatest, through all the items. It begins again wherever `segments` changes."""
    out = _empty(items, _shape("items", items, "scan"))
    _check_shape("segments", segments, "scan", items.shape)
    _operate("scan", [items, segments], [out], [_number_of(reduction), exclusive])
    return out


def select(
    items: Array, flags: Array | None = None, *, low: float | None = None, high: float | None = None
) -> tuple[Array, Array]:
    """The items whose flag is set, or else those with `low <= item < high`, and how many they are.

    The first has room for every item, so take `kept[:count]`.
    """
    kept, _, count = _select(items, flags, low, high, has_rest=False)
    return kept, count


def partition(
    items: Array, flags: Array | None = None, *, low: float | None = None, high: float | None = None
) -> tuple[Array, Array, Array]:
    """As `select`, with the other items between its two results."""
    return _select(items, flags, low, high, has_rest=True)


def histogram(items: Array, start: float, width: float, bins: int) -> Array:
    """How many items are in each bin, as int64. The first begins at `start`. NaNs are in none."""
    _shape("items", items, "histogram")
    counts = _empty(items, (bins,), "int64")
    _operate("histogram", [items], [counts], [start, width])
    return counts


def sort(keys: Array, values: Array | None = None, *, descending: bool = False) -> None:
    """Sorts along the last dimension, stably and **in place**, and moves `values` of the same shape with the keys."""
    _check_shape("values", values, "sort", _shape("keys", keys, "sort", least=1))
    _operate("sort", [], [keys, values], [descending])


def top_k(items: Array, k: int, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` greatest or least of each row along the last dimension, in order, and their indices there as int64."""
    shape = (*_shape("items", items, "top_k", least=1)[:-1], k)
    found, indices = _empty(items, shape), _empty(items, shape, "int64")
    _operate("top_k", [items], [found, indices], [largest])
    return found, indices


def _select(
    items: Array, flags: Array | None, low: float | None, high: float | None, *, has_rest: bool
) -> tuple[Array, Array, Array]:
    if (flags is None) == (low is None and high is None):
        raise TypeError("a selection takes either `flags`, or bounds")
    count = 1
    for extent in _shape("items", items, "select"):
        count *= extent
    _check_shape("flags", flags, "select", items.shape)
    outputs = _empty(items, (count,)), _empty(items, (count,)) if has_rest else None, _empty(items, (), "int64")
    _operate("select", [items, flags], outputs, [low, high])
    return outputs


def _number_of(reduction: str) -> int:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"a reduction is one of {_REDUCTIONS}, not {reduction!r}")
    return _REDUCTIONS.index(reduction)


def _shape(parameter: str, array: Array, function: str, *, least: int = 0) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise TypeError(f"`{parameter}` of `{function}` takes a tensor or an array, and not `{type(array).__name__}`")
    if len(array.shape) < least:
        raise ValueError(f"`{parameter}` of `{function}` has at least {least} dimension(s), not {len(array.shape)}")
    return tuple(array.shape)


def _check_shape(parameter: str, array: Array | None, function: str, shape: Sequence[int]) -> None:
    if array is not None and _shape(parameter, array, function) != tuple(shape):
        raise ValueError(f"`{parameter}` of `{function}` has the shape {tuple(array.shape)}, not {tuple(shape)}")


def _empty(like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    """An array of the same framework, on the same device."""
    if hasattr(like, "new_empty"):
        import torch

        return like.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None)
    if hasattr(like, "__cuda_array_interface__"):
        import cupy

        with like.device:
            return cupy.empty(shape, dtype or like.dtype)
    import numpy

    return numpy.empty(shape, dtype or like.dtype)


def _operate(name: str, inputs: Sequence[Any], outputs: Sequence[Any], options: Sequence[Any] = ()) -> None:
    if hasattr(outputs[0], "new_empty") and sys.modules["torch"].compiler.is_compiling():
        from tidegate import _operators

        _operators.operate(name, inputs, outputs, options)
    else:
        _operate_now(name, inputs, outputs, options)


def _operate_now(name: str, inputs: Sequence[Any], outputs: Sequence[Any], options: Sequence[Any]) -> None:
    _native.operate(name, [*inputs, *outputs], options, lambda count: _empty(outputs[0], (count,), "uint8"))
