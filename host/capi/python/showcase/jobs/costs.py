"""What an allocation costs from Python, and how large a batch fits under a limit."""

import bisect
import gc
import itertools
import random
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import cross_entropy

from jobs import GPU, descend, limit_to

CALLS = 100_000
STEPS = 20


def empty() -> Iterator[float]:
    """Seconds for `torch.empty` and its free, among a thousand live tensors of mixed sizes."""
    chance, device = random.Random(1), torch.device(GPU, 0)
    work = [(chance.randrange(1000), int(2 ** chance.uniform(6, 21))) for _ in range(CALLS)]
    live = [torch.empty(0)] * 1000
    gc.disable()
    while True:
        start = time.perf_counter()
        for place, elements in work:
            live[place] = torch.empty(elements, device=device)
        yield (time.perf_counter() - start) / CALLS


def transformer_steps(batch: int) -> Iterator[torch.Tensor]:
    """GPT-2 small, on sequences of 32 to 256 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_float32_matmul_precision("high")
    with torch.device(GPU):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False)).train()
    optimizer, lengths = torch.optim.AdamW(model.parameters(), lr=1e-4), random.Random(2)
    while True:
        tokens = torch.randint(model.config.vocab_size, (batch, lengths.randint(32, 256)), device=GPU)
        yield descend(optimizer, cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten()))


def transformer(limit: int) -> Iterator[int]:
    yield largest(range(1, 128), transformer_steps, limit)


def graphsage(limit: int) -> Iterator[int]:
    from jobs.graphsage import steps

    yield largest(range(2_000, 64_000, 250), steps, limit)


def largest(batches: range, steps: Callable[[int], Iterator[torch.Tensor]], limit: int) -> int:
    """By bisection. Each try begins with nothing held."""

    def runs_out(batch: int) -> bool:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        try:
            for loss in itertools.islice(steps(batch), STEPS):
                loss.item()
        except torch.OutOfMemoryError:
            return True
        return False

    limit_to(limit)
    fitting = bisect.bisect_left(batches, True, key=runs_out)
    assert 0 < fitting < len(batches), f"the answer is outside {batches}"
    return batches[fitting - 1]
