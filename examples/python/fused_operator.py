"""A differentiable PyTorch operator from two Rust kernels. With no GPU, they run on the simulated device."""

from pathlib import Path
from typing import Any

import torch

import tidegate

kernels = tidegate.load(Path(__file__).with_name("kernels"))
# The backward pass is traced too, so its kernel must be an operator.
swiglu_backward = tidegate.operator(kernels.swiglu_backward)
THREADS = 256


def blocks_for(tensor: torch.Tensor) -> int:
    return (tensor.numel() + THREADS - 1) // THREADS


@torch.library.custom_op("example::swiglu", mutates_args=())
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = result_for(gate, up)
    kernels.swiglu[blocks_for(out), THREADS](gate.contiguous(), up.contiguous(), out)
    return out


def result_for(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    torch._check(gate.shape == up.shape)
    return gate.new_empty(gate.shape)


def save(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


@torch.autograd.function.once_differentiable
def backward(ctx: Any, of_out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up, of_out = (tensor.contiguous() for tensor in (*ctx.saved_tensors, of_out))
    of_gate, of_up = torch.empty_like(gate), torch.empty_like(up)
    swiglu_backward[blocks_for(gate), THREADS](gate, up, of_out, of_gate, of_up)
    return of_gate, of_up


swiglu.register_fake(result_for)
swiglu.register_autograd(backward, setup_context=save)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = tuple(torch.randn(3, 50, device=device, dtype=torch.float64, requires_grad=True) for _ in range(2))
    torch.autograd.gradcheck(swiglu, inputs)
    torch.library.opcheck(swiglu, inputs)
    print(f"gradcheck and opcheck pass on {device}")

    @torch.compile(fullgraph=True)
    def loss(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return swiglu(gate * 2, up).square().sum()

    gate, up = (torch.randn(40, 100, device=device, requires_grad=True) for _ in range(2))
    expected = (torch.nn.functional.silu(gate * 2) * up).square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(it, (gate, up)) for it in (loss(gate, up), expected)))
    print("compiled with no break, it has PyTorch's own gradients")


if __name__ == "__main__":
    main()
