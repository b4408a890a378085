"""What the plug-in refuses, and that PyTorch works afterwards."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import tidegate
from jobs import GIB, GPU, MIB


def out_of_memory() -> Iterator[dict[str, Any]]:
    """Installs the plug-in itself, to give it a limit."""
    tidegate.install(limit=GIB)

    def ask_for_too_much(*_: object) -> torch.Tensor:
        return torch.empty(2 * GIB, dtype=torch.uint8, device=GPU)

    # The backward pass runs on autograd's own thread, which may have no current context.
    doubled = 2 * torch.ones(1, device=GPU, requires_grad=True)
    doubled.register_hook(ask_for_too_much)
    errors = {"forward": error_of(ask_for_too_much), "backward": error_of(doubled.backward)}

    went_on = can_compute(768 * MIB)
    held = tidegate.stats().held_bytes
    torch.cuda.empty_cache()
    yield {**errors, "went_on": went_on, "held": held, "held_emptied": tidegate.stats().held_bytes}


def too_late() -> Iterator[dict[str, Any]]:
    torch.zeros(1, device=GPU)
    yield {"error": error_of(tidegate.install), "went_on": can_compute(MIB)}


def error_of(call: Callable[[], object]) -> str:
    try:
        call()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"


def can_compute(size: int) -> bool:
    return torch.ones(size // 4, device=GPU).mul_(3).min().item() == 3
