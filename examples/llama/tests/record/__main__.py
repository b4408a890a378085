"""Records what the installed transformers does with small checkpoints, for the tests that run without Python.

    python examples/llama/tests/record

It writes tests/llama/recorded, and needs no GPU and no network.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keys
import models
import texts
import transformers

RECORDED = Path(__file__).parent.parent / "llama" / "recorded"


def write(name: str, common: dict[str, Any], cases: Iterable[dict[str, Any]]) -> None:
    """Each case has a line of its own, so that a change in transformers shows plainly."""
    head = json.dumps({"transformers_version": transformers.__version__, **common}, ensure_ascii=False)
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    (RECORDED / name).write_text(f'{head[:-1]}, "cases": [\n{lines}\n]}}\n')


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
weights = RECORDED / "model.safetensors"
models.save_weights(weights)
write("models.json", {"config": models.CONFIG}, (models.record(case, weights) for case in models.CASES))
write("texts.json", {"tokenizers": texts.TOKENIZERS, "prompts": texts.PROMPTS}, map(texts.record, texts.CASES))
write("keys.json", {}, keys.record(weights))
