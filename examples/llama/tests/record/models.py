"""The tokens that one small model generates under each of many configs."""

import json
import random
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 70,
    "hidden_size": 64,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 256,
    "rope_theta": 100.0,
}

MARGIN = 0.12
"""The best two scores of each recorded step are this far apart, so that bf16 picks the same."""

PROMPT_LENGTHS = [12, 5]

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ENDS = list(range(0, 70, 4))


@dataclass
class Case:
    name: str
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] | None = None
    tokens: int = 8
    differs: bool = True
    """Whether transformers' tokens differ from those of the plain model. That is checked."""
    refused: str | None = None
    """The key that the example must name, in place of giving the tokens."""


def refused(key: str, value: Any, **more: Any) -> Case:
    return Case(key, generation={key: value, **more}, refused=key)


CASES = [
    Case("plain", differs=False),
    Case("a penalty", generation={"repetition_penalty": 1.8}),
    Case("a penalty below one", generation={"repetition_penalty": 0.6}),
    Case("a penalty in an old config", {"repetition_penalty": 1.8}),
    Case("old keys beside a file of their own", {"repetition_penalty": 1.8, "num_beams": 3}, {}, differs=False),
    Case("ends in an old config", {"eos_token_id": ENDS}),
    Case("ends", {"eos_token_id": 1}, {"eos_token_id": ENDS}),
    Case("old ends beside a file without any", {"eos_token_id": ENDS}, {"bos_token_id": 1}, differs=False),
    Case(
        "Llama 3's sampling",
        generation={"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 5, "max_length": 4},
        differs=False,
    ),
    Case(
        "neutral values",
        {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "bad_words_ids": None, "length_penalty": 2.0}
        | {"repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0, "suppress_tokens": [], "mlp_bias": False},
        differs=False,
    ),
    Case("keys that mean nothing", {"pretraining_tp": 2, "use_qk_norm": True}, {"seed": 4}, differs=False),
    Case("an inner original context", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8}}),
    Case("an outer original context", {"rope_scaling": LLAMA3, "original_max_position_embeddings": 8}),
    Case(
        "both original contexts",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 200}, "original_max_position_embeddings": 8},
    ),
    Case("an original context with no scaling", {"original_max_position_embeddings": 8}, differs=False),
    Case("crossed frequency factors", {"rope_scaling": LLAMA3 | {"low_freq_factor": 40.0}}),
    Case("an inner theta", {"rope_parameters": {"rope_theta": 1e6}}),
    Case(
        "scaling over parameters",
        {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"factor": 2}},
        differs=False,
    ),
    Case("linear scaling", {"rope_scaling": {"type": "linear", "factor": 4.0}}, refused="rope_scaling"),
    Case("a window that just fits", {"sliding_window": 19}, differs=False),
    Case("a window that is one short", {"sliding_window": 18}, refused="sliding_window"),
    Case("a window and no step", {"sliding_window": 3}, tokens=1, differs=False),
    Case("a window and no cache", {"sliding_window": 3}, {"use_cache": False}, differs=False),
    Case("a window in no layer", {"sliding_window": 3, "layer_types": ["full_attention"]}, differs=False),
    Case("a window in a layer", {"sliding_window": 3, "layer_types": ["sliding_attention"]}, refused="sliding_window"),
    Case("a window said to be off", {"sliding_window": 3, "use_sliding_window": False}, refused="sliding_window"),
    Case("a window and chunks", {"sliding_window": 3}, {"prefill_chunk_size": 2}, tokens=1, refused="sliding_window"),
    Case(
        "a window and a static cache",
        {"sliding_window": 3},
        {"cache_implementation": "static"},
        tokens=1,
        refused="sliding_window",
    ),
    Case("a static cache", generation={"cache_implementation": "static"}, differs=False),
    Case("chunked attention", {"attention_chunk_size": 3}, refused="attention_chunk_size"),
    Case("a layer's own keys", {"per_layer_config": {"0": {"sliding_window": 3}}}, refused="per_layer_config"),
    Case("another activation", {"hidden_act": "relu"}, refused="hidden_act"),
    Case("beams in an old config", {"num_beams": 3}, refused="num_beams"),
    refused("num_beams", 3),
    refused("no_repeat_ngram_size", 1),
    refused("encoder_no_repeat_ngram_size", 1),
    refused("encoder_repetition_penalty", 2.0),
    refused("bad_words_ids", [[token] for token in ENDS]),
    refused("suppress_tokens", ENDS),
    refused("begin_suppress_tokens", ENDS),
    refused("sequence_bias", [[[5], 9.0]]),
    refused("forced_eos_token_id", 5),
    refused("guidance_scale", 3.0),
    refused("watermarking_config", {}),
    refused("min_new_tokens", 4, eos_token_id=ENDS),
    refused("exponential_decay_length_penalty", [1, 3.0], eos_token_id=5),
]


def save_weights(file: Path) -> None:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig.from_dict(CONFIG | {"initializer_range": 0.2}))
    save_file({name: weight.bfloat16() for name, weight in model.state_dict().items()}, file)


def load(weights: Path, config: dict[str, Any], generation: dict[str, Any] | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(weights, folder)
        Path(folder, "config.json").write_text(json.dumps(CONFIG | config))
        if generation is not None:
            Path(folder, "generation_config.json").write_text(json.dumps(generation))
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def generate(model: Any, prompt: list[int], tokens: int) -> tuple[list[int], bool]:
    """The new tokens, and whether each was picked by a clear margin."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.scores).topk(2).values
    return output.sequences[0, len(prompt) :].tolist(), bool((best[:, 0] - best[:, 1] >= MARGIN).all())


def record(case: Case, weights: Path) -> dict[str, Any]:
    plain, model = load(weights, {}, None), load(weights, case.config, case.generation)
    draws = random.Random(0)

    def find(length: int) -> tuple[list[int], list[int]]:
        for _ in range(2000):
            prompt = draws.choices(range(CONFIG["vocab_size"]), k=length)
            tokens, is_clear = generate(model, prompt, case.tokens)
            differs = tokens != generate(plain, prompt, case.tokens)[0]
            assert case.differs or not differs, f"{case.name} changes the tokens"
            if (is_clear or case.refused) and differs == case.differs:
                return prompt, tokens
        raise AssertionError(f"{case.name} changes nothing")

    prompts, tokens = zip(*map(find, PROMPT_LENGTHS[:1] if case.refused else PROMPT_LENGTHS), strict=True)
    given = {"name": case.name, "config": case.config, "generation": case.generation, "tokens": case.tokens}
    return given | {"prompts": prompts, "token_ids": tokens, "refused": case.refused}
