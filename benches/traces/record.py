"""Records the life of each tensor's storage while PyTorch runs a model with random weights, as a CSV trace.

    python record.py moe-decode moe-decode.csv.gz

It needs transformers, and no GPU.
"""

import csv
import gzip
import itertools
import random
import sys
import weakref
from typing import Any

import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recorder(TorchDispatchMode):
    """Sees each operation's results, and so no scratch memory that an operation keeps to itself."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tuple[str, int, int, int]] = []
        self.frees: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.finalize] = weakref.WeakKeyDictionary()
        self.numbers = itertools.count()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operation(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)):
            if storage.nbytes() and storage not in self.frees:
                block = next(self.numbers), storage.nbytes(), 0
                self.rows.append(("alloc", *block))
                self.frees[storage] = weakref.finalize(storage, self.rows.append, ("free", *block))
        return results

    def save(self, path: str) -> None:
        # A trace is replayed over and over, so it leaves nothing live.
        for free in list(self.frees.values()):
            free()
        with gzip.open(path, "wt", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([("op", "id", "size", "stream"), *self.rows])


def moe_decode(recorder: Recorder, chance: random.Random) -> None:
    """Requests of varying size to a mixture of experts, each of which gets a varying share of the tokens."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 16}
    config = transformers.MixtralConfig(
        num_local_experts=16, eos_token_id=None, experts_implementation="eager", **sizes
    )
    with recorder:
        model = transformers.MixtralForCausalLM(config).eval()
        for _ in range(6):
            prompts = torch.randint(config.vocab_size, (chance.randint(1, 32), chance.randint(16, 1024)))
            model.generate(prompts, max_new_tokens=chance.randint(4, 16), do_sample=False)


def vit_resolutions(recorder: Recorder, chance: random.Random) -> None:
    """Training a vision transformer in mixed precision on images of varying size, with evaluation between steps."""
    # No size depends on a value, so none is computed.
    with FakeTensorMode(), recorder:
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for step in range(24):
            is_training, (height, width) = step % 6 < 5, (16 * chance.randint(8, 28) for _ in range(2))
            images = torch.randn(16 if is_training else 96, 3, height, width)
            with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(is_training):
                loss = model(images, interpolate_pos_encoding=True).logits.square().mean()
            if is_training:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()


WORKLOADS = {"moe-decode": moe_decode, "vit-resolutions": vit_resolutions}


def main(workload: str, path: str) -> None:
    torch.manual_seed(0)
    recorder = Recorder()
    WORKLOADS[workload](recorder, random.Random(0))
    recorder.save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
