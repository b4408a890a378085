"""Kernels and operations under `torch.compile`."""

from typing import Any

import pytest
import torch
import torch._dynamo.testing

import tidegate


def test_an_operator_is_traced_with_no_break_and_for_any_length(kernels: Any, device: str) -> None:
    saxpy, graphs = tidegate.operator(kernels.saxpy), torch._dynamo.testing.CompileCounterWithBackend("inductor")
    assert tidegate.operator(kernels.saxpy) is saxpy

    @torch.compile(fullgraph=True, dynamic=True, backend=graphs)
    def work(x: torch.Tensor) -> torch.Tensor:
        y = x.cos()
        saxpy[(x.numel() + 31) // 32, 32](2.0, x + 1, y=y)
        return y * 3

    for length in (100, 1000):
        x = torch.randn(length, device=device)
        torch.testing.assert_close(work(x), (x.cos() + 2 * (x + 1)) * 3)
    assert graphs.frame_count == 1


def test_an_operator_passes_opcheck_with_every_kind_of_value(kernels: Any, device: str) -> None:
    values, out = tidegate.operator(kernels.values), torch.zeros(7, dtype=torch.int64, device=device)
    arguments = -3, 4, 1.5, 0.0, True, [1, 2, 3], [0, 0, 0, 0, 9, 0, 0, 0]
    torch.library.opcheck(values.op, ([1], [1], 0, *arguments, out))
    torch.compile(lambda out: values[1, 1](*arguments, out), fullgraph=True)(out)
    assert out.tolist() == [-3, 4, 0x3E00, 0, 1, 3, 9]


def test_an_operator_keeps_its_kernels_checks(kernels: Any, device: str) -> None:
    saxpy, y = tidegate.operator(kernels.saxpy), torch.zeros(4, device=device)
    with pytest.raises(TypeError, match="`x` of `saxpy` takes elements of float32"):
        saxpy[1, 4](2.0, y.double(), y)
    with pytest.raises(ValueError, match="`x` of `saxpy` needs a gradient"):
        saxpy[1, 4](2.0, torch.ones(4, device=device, requires_grad=True), y)
    with pytest.raises(TypeError, match="`saxpy` takes a, x, y"):
        saxpy[1, 4](2.0, y)


def test_the_ready_made_operations_are_traced_with_no_break(device: str) -> None:
    def work(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        attended = tidegate.ops.attention(x, x, x, causal=True, scale=0.1)
        product = tidegate.ops.matmul(attended, x.mT).float()
        kept, count = tidegate.ops.select(product, high=0.5)
        tidegate.ops.sort(product)
        return *tidegate.ops.top_k(product, 2), tidegate.ops.scan(product), count, kept[:5]

    x = torch.randn(1, 2, 16, 64, device=device).half()
    torch.testing.assert_close(torch.compile(work, fullgraph=True)(x), work(x), rtol=0, atol=0)


@pytest.mark.gpu
def test_compiled_graphs_replay_an_operator(kernels: Any) -> None:
    saxpy = tidegate.operator(kernels.saxpy)

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def work(x: torch.Tensor) -> torch.Tensor:
        y = x + 1
        saxpy[4, 256](2.0, x, y)
        return tidegate.ops.scan(y)

    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for step in range(5):
        assert work(torch.full((1000,), float(step), device="cuda"))[-1].item() == 1000 * (3 * step + 1)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped
