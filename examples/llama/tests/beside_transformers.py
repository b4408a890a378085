"""Has transformers make Llama checkpoints with random weights, and compares the example with it on them.

    python beside_transformers.py path/to/llama [NAME...]

It needs no network. Without a GPU, name only the small models.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, RepetitionPenaltyLogitsProcessor

MARGIN = 0.5
"""Where the best two logits are this far apart, the token must be the best. No first logit may be half as far off."""

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@dataclass
class Case:
    sizes: tuple[int, int, int, int, int, int, int]
    """The vocabulary, width, hidden width, layers, heads, key-value heads and head size."""
    dtype: torch.dtype
    prompts: list[int]
    tokens: int
    shard: str = "50GB"
    tied: bool = False
    rope: dict[str, Any] | None = None
    penalty: float = 1.0


CASES = {
    "small": Case((1000, 192, 344, 2, 3, 1, 64), torch.float32, [1, 40, 100], 8, shard="500KB", rope=LLAMA3_ROPE),
    "small-128": Case((1001, 256, 512, 2, 4, 4, 128), torch.float16, [70], 8, tied=True),
    "small-penalty": Case((1000, 192, 344, 2, 3, 1, 64), torch.bfloat16, [900, 300], 12, penalty=1.5),
    "penalty": Case((128256, 512, 1024, 2, 8, 2, 64), torch.bfloat16, [4000, 9, 9], 64, tied=True, penalty=0.7),
    "long": Case((32000, 1024, 2816, 4, 8, 2, 128), torch.float16, [9000, 300], 40, shard="100MB", rope=LLAMA3_ROPE),
    "8B-wide": Case((128256, 4096, 14336, 2, 32, 8, 128), torch.bfloat16, [700] + [5] * 39, 16, shard="1GB"),
    "1B": Case((128256, 2048, 8192, 16, 32, 8, 64), torch.bfloat16, [512, 3, 2100], 64, tied=True, rope=LLAMA3_ROPE),
}


def make(case: Case, folder: str) -> Any:
    vocabulary, width, hidden, layers, heads, kv_heads, head_size = case.sizes
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
        max_position_embeddings=131072,
        tie_word_embeddings=case.tied,
        rope_parameters=case.rope,
        initializer_range=1.2 / width**0.5,
    )
    model = LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5).mul_(2 if name == "model.norm.weight" else 1)
    model.generation_config.repetition_penalty = case.penalty
    model.to(case.dtype).save_pretrained(folder, max_shard_size=case.shard)
    # The example makes every weight bf16. Loading anew also restores the rope's frequencies, which `to` has rounded.
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).to(torch.get_default_device())
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    return model


def agrees(name: str, case: Case, command: str) -> bool:
    prompts = [torch.randint(case.sizes[0], (length,)).tolist() for length in case.prompts]
    with tempfile.TemporaryDirectory() as folder:
        model = make(case, folder)
        arguments = [command, "--model", folder, "--json", "--ignore-eos", f"--tokens={case.tokens}"]
        arguments += [f"--prompt-ids={prompt}" for prompt in prompts]
        reports, from_two = (
            [json.loads(line) for line in subprocess.check_output(arguments + more).splitlines()]
            for more in ([], ["--disaggregate"])
        )

    error, clear, wrong = 0.0, 0, 0
    for prompt, report in zip(prompts, reports, strict=True):
        # It is given the example's own tokens, so a near tie does not end the comparison.
        tokens = report["token_ids"]
        logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        error = max(error, *(abs(it - logits[0, int(id)].item()) for id, it in report["first_top_logits"].items()))
        penalize = RepetitionPenaltyLogitsProcessor(case.penalty)
        for step in range(len(tokens)):
            logits[step] = penalize(torch.tensor([prompt + tokens[:step]]), logits[step][None])[0]
        best = logits.topk(2).values
        clear += int((best[:, 0] - best[:, 1] >= MARGIN).sum())
        wrong += int((best[:, 0] - logits[range(len(tokens)), tokens] >= MARGIN).sum())
    same = [it["token_ids"] for it in reports] == [it["token_ids"] for it in from_two]
    print(f"{name}: first logits within {error:.3f}; {wrong} wrong of {len(prompts) * case.tokens} tokens,", end=" ")
    print(f"{clear} of them clear; with two processes, {'the same' if same else 'OTHER'} tokens", flush=True)
    return error < MARGIN / 2 and wrong == 0 and clear > 0 and same


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    outcomes = [agrees(name, CASES[name], sys.argv[1]) for name in sys.argv[2:] or CASES]
    sys.exit(not all(outcomes))
