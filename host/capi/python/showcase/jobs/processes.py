"""Tensors for another process, and a script that does not know of tidegate."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import tidegate
from jobs import GIB, GPU

SCRIPT = """
import torch, torch.distributed as distributed
distributed.init_process_group("nccl")
numbers = torch.ones(4, device="cuda")
distributed.all_reduce(numbers)
print(torch.cuda.get_allocator_backend(), numbers.sum().item())
distributed.destroy_process_group()
"""


def double_each(pipe: Connection, with_tidegate: bool) -> None:
    if with_tidegate:
        tidegate.install()
    torch.ones(1, device=GPU).mul_(2).sum(dtype=torch.float64).item()
    pipe.send("ready")
    while (tensor := pipe.recv()) is not None:
        total = tensor.mul_(2).sum(dtype=torch.float64).item()
        del tensor
        pipe.send(total)


def send_to_another_allocator() -> Iterator[dict[str, Any]]:
    return send(is_receiver_alike=False)


def send(*, is_receiver_alike: bool = True) -> Iterator[dict[str, Any]]:
    """Each tensor is sent while its fill is still queued, and the receiver writes to it."""
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with_tidegate = (torch.cuda.get_allocator_backend() == "tidegate") == is_receiver_alike
    receiver = context.Process(target=double_each, args=(theirs, with_tidegate))
    receiver.start()
    theirs.close()
    pipe.recv()
    are_right = []
    for value, elements in enumerate([5, 3_000_000, 3_000_000, GIB // 4], start=1):
        torch.cuda._sleep(10**8)
        tensor, start = torch.full((elements,), float(value), device=GPU), time.perf_counter()
        pipe.send(tensor)
        total, seconds = pipe.recv(), time.perf_counter() - start
        are_right.append(total == 2 * value * elements and bool((tensor == 2 * value).all()))
        del tensor
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
    pipe.send(None)
    receiver.join()
    yield {"are right": all(are_right), "status": receiver.exitcode, "seconds": seconds}


def under_torchrun() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        torchrun = [
            "torch.distributed.run",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        run = subprocess.run(
            [sys.executable, "-m", *torchrun, "-m", "tidegate", script], capture_output=True, text=True
        )
    yield run.stdout.strip() if run.returncode == 0 else run.stderr[-2000:]
