"""Times what a cold cache costs a PyTorch program, on tidegate and on expandable segments.

Each figure is the median over new processes, which take turns at the GPU. It needs transformers, and a card of 80 GB.
"""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as multiprocessing

ALLOCATORS = ("tidegate", "expandable")
PROCESSES = 3
GB = 10**9


def use(allocator: str) -> None:
    if allocator == "tidegate":
        import tidegate

        tidegate.install()
    else:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    torch.ones(1, device="cuda").item()


def prepare() -> None:
    from transformers import GPT2LMHeadModel  # noqa: F401


def timed(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def train() -> dict[str, float]:
    """GPT-2 small, on 8 sequences of 512 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_float32_matmul_precision("high")
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False)).train()
        tokens = torch.randint(model.config.vocab_size, (8, 512))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def emptied() -> None:
        torch.cuda.empty_cache()
        step()

    return {
        "the first step": timed(step),
        "a warm step": statistics.median(timed(step) for _ in range(9)),
        "empty_cache and a step": statistics.median(timed(emptied) for _ in range(5)),
    }


def load() -> dict[str, float]:
    """The tensors of a model of Llama 70B's shape, at two bytes to an element, for as many layers as make 70 GB."""
    width, keys, hidden = 8192, 1024, 28_672
    layer = [width * width] * 2 + [width * keys] * 2 + [width * hidden] * 3 + [width] * 2
    lengths = layer * round(70 * GB / (2 * sum(layer)))
    tensors: list[torch.Tensor] = []

    def give_back() -> None:
        tensors.clear()
        torch.cuda.empty_cache()

    give_back()
    there = timed(lambda: tensors.extend(torch.empty(it, dtype=torch.bfloat16, device="cuda") for it in lengths))
    return {"allocating 70 GB": there, "giving it back": timed(give_back)}


def receive(pipe: Connection, allocator: str) -> None:
    use(allocator)
    pipe.send(None)
    pipe.send(pipe.recv()[-1].item())


def send(allocator: str) -> dict[str, float]:
    """Until the other process, which has its context already, has read the last element."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    receiver = context.Process(target=receive, args=(theirs, allocator))
    receiver.start()
    theirs.close()
    ours.recv()
    tensors = [torch.ones(8 * GB, dtype=torch.uint8, device="cuda")]

    def hand_over() -> None:
        ours.send(tensors[0])
        assert ours.recv() == 1

    seconds = timed(hand_over)
    receiver.join()
    return {"sending 8 GB": seconds}


def main() -> None:
    context = multiprocessing.get_context("spawn")
    workers = [(name, ProcessPoolExecutor(1, context, use, (name,))) for name in ALLOCATORS * PROCESSES]
    for ready in [worker.submit(prepare) for _, worker in workers]:
        ready.result()
    times: dict[str, dict[str, list[float]]] = {}
    for name, worker in workers:
        for job in (worker.submit(train), worker.submit(load), worker.submit(send, name)):
            for row, seconds in job.result().items():
                times.setdefault(row, {}).setdefault(name, []).append(seconds)
        worker.shutdown()
    for row, samples in times.items():
        ours, theirs = (statistics.median(samples[name]) for name in ALLOCATORS)
        print(f"{row}: {ours * 1e3:.0f} ms against {theirs * 1e3:.0f}; speed over expandable: {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
