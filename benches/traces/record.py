"""Records what PyTorch asks of its allocator while it runs a model with random weights, as a CSV trace.

    python record.py moe-decode moe-decode.csv.gz

It needs a GPU and transformers.
"""

import csv
import gzip
import itertools
import random
import sys

import torch
import transformers

DEVICE = "cuda"


def moe_decode(chance: random.Random) -> None:
    """Requests of varying size to a mixture of experts, each of which gets a varying share of the tokens."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 16}
    config = transformers.MixtralConfig(
        num_local_experts=16, eos_token_id=None, experts_implementation="eager", **sizes
    )
    model = transformers.MixtralForCausalLM(config).to(DEVICE, torch.bfloat16).eval()
    for _ in range(6):
        prompts = torch.randint(config.vocab_size, (chance.randint(1, 32), chance.randint(16, 1024)), device=DEVICE)
        model.generate(prompts, max_new_tokens=chance.randint(4, 16), do_sample=False)


def vit_resolutions(chance: random.Random) -> None:
    """Training a vision transformer in mixed precision on images of varying size, with evaluation between steps."""
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(24):
        is_training, (height, width) = step % 6 < 5, (16 * chance.randint(8, 28) for _ in range(2))
        images = torch.randn(16 if is_training else 96, 3, height, width, device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16), torch.set_grad_enabled(is_training):
            loss = model(images, interpolate_pos_encoding=True).logits.square().mean()
        if is_training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


WORKLOADS = {"moe-decode": moe_decode, "vit-resolutions": vit_resolutions}


def main(workload: str, path: str) -> None:
    torch.manual_seed(0)
    torch.cuda.memory._record_memory_history(context=None)
    WORKLOADS[workload](random.Random(0))

    live: dict[int, tuple[int, int, int]] = {}
    numbers, streams = itertools.count(), {0: 0}
    with gzip.open(path, "wt", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["op", "id", "size", "stream"])
        for event in torch.cuda.memory._snapshot()["device_traces"][0]:
            if event["action"] == "alloc":
                live[event["addr"]] = next(numbers), event["size"], streams.setdefault(event["stream"], len(streams))
                rows.writerow(["alloc", *live[event["addr"]]])
            elif event["action"] == "free_completed":
                rows.writerow(["free", *live.pop(event["addr"])])
        # A trace is replayed over and over, so it leaves nothing live.
        rows.writerows(["free", *block] for block in live.values())
    peak_live = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    print(f"{next(numbers):,} allocations, {peak_live:,} live at the peak, {torch.cuda.max_memory_reserved():,} held")


if __name__ == "__main__":
    main(*sys.argv[1:])
