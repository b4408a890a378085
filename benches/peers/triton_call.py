"""What a call of a Rust kernel costs the host, beside a Triton kernel's in the same program. Needs a GPU.

The two take turns. Each turn is fewer calls than the driver queues, so neither waits for the card, and the figure is
the median turn. The last line is the lower of the two ratios.
"""

# Triton takes an annotation for the type that it is to compile for.
# ruff: noqa: ANN001

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.language as tl

import tidegate

CALLS, TURNS, LENGTH = 300, 101, 1024


@triton.jit
def saxpy(a, x, y, length, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(y + i, i < length) + a * tl.load(x + i, i < length), i < length)


@triton.jit
def swiglu_backward(gate, up, of_out, of_gate, of_up, length, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, gradient = tl.load(gate + i, i < length), tl.load(of_out + i, i < length)
    is_open = tl.sigmoid(x)
    tl.store(of_gate + i, gradient * tl.load(up + i, i < length) * is_open * (1 + x * (1 - is_open)), i < length)
    tl.store(of_up + i, gradient * x * is_open, i < length)


def microseconds(*calls: Callable[[], object]) -> list[float]:
    turns: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for call, times in zip(calls, turns, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(times) for times in turns]


kernels = tidegate.load(Path(__file__).parents[2] / "examples/python/kernels")
as_operator = tidegate.operator(kernels.saxpy)
x, y, *others = five = [torch.zeros(LENGTH, device="cuda") for _ in range(5)]

pairs = {
    "two tensors": microseconds(
        lambda: kernels.saxpy[4, 256](2.0, x, y), lambda: saxpy[(4,)](2.0, x, y, LENGTH, BLOCK=256)
    ),
    "five tensors, generic": microseconds(
        lambda: kernels.swiglu_backward[4, 256](*five), lambda: swiglu_backward[(4,)](*five, LENGTH, BLOCK=256)
    ),
}
print(f"on {torch.cuda.get_device_name()}, with PyTorch {torch.__version__} and Triton {triton.__version__}")
for name, (ours, theirs) in pairs.items():
    print(f"{name}: {ours:.1f} µs, and Triton {theirs:.1f}")
print(
    "as an operator: {:.1f} µs, and PyTorch's add_ {:.1f}".format(
        *microseconds(lambda: as_operator[4, 256](2.0, x, y), lambda: y.add_(x, alpha=2.0))
    )
)
print(f"speed over Triton: {min(theirs / ours for ours, theirs in pairs.values()):.1f}")
