"""The keys that transformers reads, found from transformers itself so that a new one is not overlooked."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any
from unittest import mock

import models
import transformers
from transformers import GenerationConfig, LlamaConfig
from transformers.modeling_rope_utils import RopeParameters


def of_config(weights: Path) -> set[str]:
    """The config's fields, and whatever else it is asked for while a model loads and generates."""
    asked = {field.name for field in dataclasses.fields(LlamaConfig)}

    def note(_: Any, name: str) -> Any:
        asked.add(name)
        raise AttributeError(name)

    with mock.patch.object(LlamaConfig, "__getattr__", note, create=True):
        models.generate(models.load(weights, {}, None), [1, 2, 3], 2)
    return asked


def of_tokenizer() -> set[str]:
    """The arguments of each supported class, and those that its bases pick out of the rest."""
    found: set[str] = set()
    for name in [
        "PreTrainedTokenizerBase",
        "TokenizersBackend",
        "LlamaTokenizer",
        "CodeLlamaTokenizer",
        "GPT2Tokenizer",
    ]:
        constructor = getattr(transformers, name).__init__
        found |= set(inspect.signature(constructor).parameters) - {"self", "args", "kwargs"}
        found |= set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', inspect.getsource(constructor)))
    return found


def record(weights: Path) -> list[dict[str, Any]]:
    generation = set(vars(GenerationConfig()))
    found = {
        "config": of_config(weights) | generation,
        "generation": generation,
        "rope": set(RopeParameters.__annotations__),
        "tokenizer": of_tokenizer(),
    }
    return [{"of": of, "keys": sorted(key for key in keys if not key.startswith("_"))} for of, keys in found.items()]
