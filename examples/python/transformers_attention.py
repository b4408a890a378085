"""Runs a transformers model on tidegate's attention, and checks that it gives the tokens that PyTorch's does.

    python transformers_attention.py [--model NAME] [--tokens N]

With no GPU, the attention runs on the simulated device. The model's heads must have 64 or 128 elements.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tidegate.transformers  # noqa: F401  It registers the attention.

PROMPTS = ["The capital of France is", "One, two,", "Water boils at a temperature of one hundred degrees"]

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=8)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float16).to(device)
batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)

texts = {}
for attention in ("sdpa", "tidegate"):
    model.set_attn_implementation(attention)
    tokens = model.generate(**batch, max_new_tokens=options.tokens, do_sample=False)
    texts[attention] = tokenizer.batch_decode(tokens, skip_special_tokens=True)

print(*map(repr, texts["tidegate"]), sep="\n")
assert texts["tidegate"] == texts["sdpa"], texts["sdpa"]
print(f"PyTorch's attention gives the same, on {device}")
