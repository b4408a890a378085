"""Times PyTorch's sharing of a 1 GiB CUDA tensor, as `cargo bench --bench sharing` times ours.

Each time is from the call that sends it until the other process, which has its context already, holds the tensor.
"""

import statistics
import time
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as multiprocessing

ROUNDS = 21


def receive(pipe: Connection) -> None:
    torch.zeros(1, device="cuda").item()
    pipe.send(None)
    for keeps in (False, True):
        kept = []
        for _ in range(ROUNDS):
            kept.append(pipe.recv())
            received_at = time.monotonic()
            if not keeps:
                kept.clear()
            pipe.send(received_at)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=receive, args=(theirs,))
    child.start()
    ours.recv()
    tensors = {name: torch.zeros(1 << 30, dtype=torch.uint8, device="cuda") for name in ("dropped", "kept")}
    for name, tensor in tensors.items():
        times = []
        for _ in range(ROUNDS):
            torch.cuda.synchronize()
            start = time.monotonic()
            ours.send(tensor)
            times.append(1e6 * (ours.recv() - start))
        warm = statistics.median(times[1:])
        print(f"1 GiB, {name} by the receiver: {times[0]:.0f} µs the first time, and then {warm:.0f} µs")
    child.join()


if __name__ == "__main__":
    main()
