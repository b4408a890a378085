"""Deterministic training on random data, a few timed steps at a time."""

import gc
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from jobs import GPU, be_deterministic, descend

WARM_UP_STEPS = 10
TIMED_STEPS = 4

TOKENS_SHAPE = (8, 512)
IMAGES_SHAPE = (64, 3, 224, 224)
DISTINCT_BATCHES = 4

Batch = tuple[torch.Tensor, torch.Tensor]


def gpt2() -> Iterator[dict[str, Any]]:
    """GPT-2 small, with 124 million parameters."""
    from transformers import GPT2Config, GPT2LMHeadModel

    be_deterministic()
    # Eager attention is plain matrix products, so no fused kernel's order of summing comes into it.
    config = GPT2Config(attn_implementation="eager", use_cache=False)
    with torch.device(GPU):
        model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = torch.randint(config.vocab_size, (DISTINCT_BATCHES, *TOKENS_SHAPE), device=GPU)

    def loss_on(tokens: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(tokens).logits.flatten(0, 1), tokens.roll(-1, dims=1).flatten())

    yield from in_rounds(descend(optimizer, loss_on(tokens)) for tokens in itertools.cycle(batches))


def resnet() -> Iterator[dict[str, Any]]:
    """ResNet-50, whose next batch is uploaded and converted on a side stream."""
    from torchvision.models import resnet50

    be_deterministic()
    model = resnet50()
    # The same function at this image size. Adaptive pooling has no deterministic backward pass in general.
    model.avgpool = torch.nn.AvgPool2d(7)
    model.to(GPU).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    on_host = [
        (
            torch.randint(256, IMAGES_SHAPE, dtype=torch.uint8).pin_memory(),
            torch.randint(1000, IMAGES_SHAPE[:1]).pin_memory(),
        )
        for _ in range(DISTINCT_BATCHES)
    ]
    batches = prefetched(itertools.cycle(on_host))
    yield from in_rounds(descend(optimizer, cross_entropy(model(images), labels)) for images, labels in batches)


def prefetched(on_host: Iterator[Batch]) -> Iterator[Batch]:
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()

    def upload(images: torch.Tensor, labels: torch.Tensor) -> Batch:
        with torch.cuda.stream(side):
            return images.to(GPU, non_blocking=True) / 255, labels.to(GPU, non_blocking=True)

    coming = upload(*next(on_host))
    for following in on_host:
        main.wait_stream(side)
        batch, coming = coming, upload(*following)
        for tensor in batch:
            tensor.record_stream(main)
        yield batch


def in_rounds(steps: Iterator[torch.Tensor]) -> Iterator[dict[str, Any]]:
    """Takes the warm-up steps, and after that a few steps for each round."""
    torch.set_float32_matmul_precision("high")
    for count in itertools.chain([WARM_UP_STEPS], itertools.repeat(TIMED_STEPS)):
        # The first step of a round is not timed: it brings the GPU back from the other process.
        losses = [next(steps)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        losses += itertools.islice(steps, count)
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / count
        # A full collection over these libraries' objects takes longer than a step.
        gc.freeze()
        yield {
            "losses": torch.stack(losses).tolist(),
            "step_seconds": seconds,
            "peak_held": torch.cuda.max_memory_reserved(),
        }
