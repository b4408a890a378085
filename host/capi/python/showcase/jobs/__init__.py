"""The work that children run on the GPU, and what several of them need."""

import hashlib

import torch

GPU = "cuda"
MIB, GIB = 2**20, 2**30


def be_deterministic() -> None:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    # Filling every new tensor would hide a read of stale memory, and pad the step time.
    torch.utils.deterministic.fill_uninitialized_memory = False


def limit_to(size: int) -> None:
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties().total_memory)


def block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=GPU)


def digest(*tensors: torch.Tensor) -> str:
    """It differs if any bit does."""
    data = (tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()[:16]


def network(width: int = 1024) -> torch.nn.Module:
    layers = (layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.GELU()))
    return torch.nn.Sequential(*layers).to(GPU)


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> torch.Tensor:
    """One step of training. The loss stays on the GPU, so the host need not wait for it."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
