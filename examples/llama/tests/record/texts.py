"""The tokens and the text that small tokenizers give, under each of many configs."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

PROMPTS = ["a b", " ab  12", "<s>a</s> b<unk>", "a <x> b<y>ab", "a<|endoftext|>b<pad>", "a\n\u00e9 \u2581<PRE>b z ."]


def token(content: str, **flags: Any) -> dict[str, Any]:
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content} | plain | flags


def tokenizer(pieces: list[str], merges: list[str], model: dict[str, Any], **parts: Any) -> dict[str, Any]:
    specials = ["<unk>", "<s>", "</s>"]
    vocabulary = {piece: id for id, piece in enumerate(specials + pieces + [it.replace(" ", "") for it in merges])}
    added = [{"id": id} | token(content, special=True) for id, content in enumerate(specials)]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges} | model
    return {"version": "1.0", "added_tokens": added, "model": model} | parts


START = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}

TOKENIZERS = {
    # As Llama 2 and TinyLlama have.
    "sentencepiece": tokenizer(
        ["<0x0A>", "<0xC3>", "<0xA9>", "<0xE2>", *"▁ab12<>xys/."],
        ["▁ a", "▁ b", "▁a b", "a b", "▁ ▁"],
        {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
        normalizer={
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        post_processor=START,
        decoder={
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    ),
    # As SmolLM2 and Llama 3 have.
    "bytes": tokenizer(
        [*"ĠĊÃ©âab12<>xys/."],
        ["Ġ a", "Ġ b", "a b", "Ġ Ġ", "1 2"],
        {},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTES]},
        decoder=BYTES,
    ),
    "words": tokenizer([*"ab."], [], {"type": "WordLevel", "unk_token": "<unk>"}, pre_tokenizer={"type": "Whitespace"}),
}


@dataclass
class Case:
    name: str
    tokenizer: str
    config: dict[str, Any] | None
    """That of the tokenizer."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Other files. Keys for `config.json` and `tokenizer.json` join those that they have."""
    refused: str | None = None
    """The key that the example must name, in place of giving the tokens."""


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
FAST = {"tokenizer_class": "PreTrainedTokenizerFast"}
CODE = {"tokenizer_class": "CodeLlamaTokenizerFast"}
LISTED = {"added_tokens_decoder": {"100": token("<x>", lstrip=True), "99": token("<y>", special=True, rstrip=True)}}
MAP, ADDED = "special_tokens_map.json", "added_tokens.json"
PADDING = {"strategy": {"Fixed": 30}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}

CASES = [
    *(Case(f"{name} alone", name, None) for name in TOKENIZERS),
    Case("Llama's class", "sentencepiece", LLAMA),
    Case("a class in the model's config", "sentencepiece", {}, {"config.json": LLAMA}),
    Case("legacy", "sentencepiece", LLAMA | {"legacy": True}),
    Case("no prefix space", "sentencepiece", LLAMA | {"add_prefix_space": False, "legacy": True}),
    Case("nulls", "sentencepiece", LLAMA | {"add_prefix_space": None, "legacy": None, "pad_token": None}),
    Case("ends that are asked for", "sentencepiece", LLAMA | {"add_bos_token": False, "add_eos_token": True}),
    Case("a start that is asked for", "bytes", FAST | {"add_bos_token": True, "bos_token": "<s>"}),
    Case("an end in the old map", "sentencepiece", LLAMA, {MAP: {"add_eos_token": True}}, refused="add_eos_token"),
    Case("Llama's class for bytes", "bytes", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    Case("GPT-2's class", "bytes", GPT2),
    Case("GPT-2's class with a prefix space", "bytes", GPT2 | {"add_prefix_space": True}),
    Case("a prefix space with no class", "bytes", FAST | {"add_prefix_space": True}),
    Case("Code Llama's class", "sentencepiece", CODE, {"tokenizer.json": {"post_processor": None}}),
    Case("Code Llama with no infilling", "sentencepiece", CODE | {"prefix_token": None, "add_prefix_space": False}),
    Case("another class", "bytes", {"tokenizer_class": "Qwen2Tokenizer"}, refused="tokenizer_class"),
    Case("listed tokens", "bytes", FAST | LISTED),
    Case("listed tokens in place of the saved", "bytes", GPT2 | LISTED),
    Case("listed tokens with Llama's class", "sentencepiece", LLAMA | LISTED | {"legacy": True}),
    Case("a listed token with a name", "bytes", LISTED | {"pad_token": "<x>"}),
    Case("a saved token that is listed anew", "bytes", {"added_tokens_decoder": {"2": token("</s>", rstrip=True)}}),
    Case(
        "a saved token with a name",
        "bytes",
        {"pad_token": "<x>"},
        {"tokenizer.json": {"added_tokens": [{"id": 24} | token("<x>")]}},
    ),
    Case("a name in both", "bytes", {"image_token": "<y>"}, {MAP: {"image_token": "<x>"}}),
    Case("an object with no type", "bytes", {"image_token": token("<x>")}),
    Case("old files beside a list", "bytes", LISTED, {MAP: {"pad_token": "<pad>"}, ADDED: {"ab": 50}}),
    Case("named tokens", "bytes", {"pad_token": "<pad>", "eos_token": "<y>", "image_token": "<x>"}),
    Case("a named object", "sentencepiece", {"pad_token": token("<x>", normalized=True) | {"__type": "AddedToken"}}),
    Case("additional tokens", "bytes", {"additional_special_tokens": ["<y>", "<x>"], "extra_special_tokens": {}}),
    Case("extra tokens", "bytes", {"additional_special_tokens": ["<y>"], "extra_special_tokens": ["<x>"]}),
    Case("extra tokens with names", "bytes", {"extra_special_tokens": {"image_token": "<x>"}}),
    Case("two new names", "bytes", {"video_token": "<y>", "image_token": "<x>"}, refused="image_token"),
    Case("the old map", "bytes", {"pad_token": "<y>"}, {MAP: {"pad_token": token("<x>", lstrip=True)}}),
    Case("additional tokens in the old map", "bytes", None, {MAP: {"additional_special_tokens": ["<x>"]}}),
    Case(
        "additional tokens in both",
        "bytes",
        {"additional_special_tokens": ["<y>"]},
        {MAP: {"additional_special_tokens": ["<x>"]}},
    ),
    Case("extra tokens in both", "bytes", {"extra_special_tokens": ["<y>"]}, {MAP: {"extra_special_tokens": ["<x>"]}}),
    Case("the old list", "sentencepiece", {"pad_token": "<y>"}, {ADDED: {"<x>": 91, "<y>": 90}}),
    Case("split special tokens", "sentencepiece", LLAMA | LISTED | {"split_special_tokens": True}),
    Case("saved padding", "bytes", {"model_max_length": 2}, {"tokenizer.json": {"padding": PADDING}}),
    Case("cleaning that BPE skips", "bytes", {"clean_up_tokenization_spaces": True}),
    Case("cleaning", "words", {"clean_up_tokenization_spaces": True}, refused="clean_up_tokenization_spaces"),
]


def record(case: Case) -> dict[str, Any]:
    files = case.files | ({} if case.config is None else {"tokenizer_config.json": case.config})
    common = {"config.json": {"model_type": "llama"}, "tokenizer.json": TOKENIZERS[case.tokenizer]}
    with tempfile.TemporaryDirectory() as folder:
        for name in files | common:
            Path(folder, name).write_text(json.dumps(common.get(name, {}) | files.get(name, {})))
        loaded = AutoTokenizer.from_pretrained(folder)
    ids = [loaded(prompt).input_ids for prompt in PROMPTS]
    texts = [loaded.decode(it, skip_special_tokens=True) for it in ids]
    given = {"name": case.name, "tokenizer": case.tokenizer, "files": files}
    return given | {"ids": ids, "texts": texts, "refused": case.refused}
