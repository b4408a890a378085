"""tidegate's attention, for models of the transformers library. Importing this registers it as `"tidegate"`:

    import tidegate.transformers
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="tidegate")

It is for inference, with full or causal attention and any padding. Anything else is refused by name.
"""

import functools
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from tidegate import ops

# What a model may ask for, by its keyword.
_REFUSED = {
    "dropout": "dropout; call `model.eval()`",
    "sliding_window": "sliding window",
    "softcap": "soft cap on its scores",
    "s_aux": "attention sinks",
    "position_bias": "position bias",
    "sinks": "attention sinks",
    "indices": "sparse indices",
    "block_indices": "sparse indices",
    "head_mask": "head mask",
    "cu_seq_lens_q": "packed sequences",
    "output_attentions": "attention weights to output",
}


def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[sequences, heads, tokens, head]`, and gives `[sequences, tokens, heads, head]`."""
    for keyword, given in {"dropout": dropout, **options}.items():
        if keyword in _REFUSED and (isinstance(given, torch.Tensor) or given):
            raise NotImplementedError(f"tidegate's attention has no {_REFUSED[keyword]}")
    if torch.is_grad_enabled() and any(it.requires_grad for it in (query, key, value)):
        raise NotImplementedError("tidegate's attention has no gradients; run the model under `torch.no_grad()`")
    if attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.dtype != torch.bool):
        raise NotImplementedError("tidegate's attention has no mask but one of padding, with a row for each sequence")

    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    sequences, heads, tokens, head = query.shape
    if attention_mask is None:
        out = query.new_empty(sequences, tokens, heads, head)
        ops.attention(query, key, value, causal=causal, scale=scaling, out=out.transpose(1, 2))
        return out, None

    # Causal queries are the last of the keys. A static cache has room for more keys than the mask has.
    is_query = attention_mask[:, -tokens:] if causal else attention_mask.new_ones(sequences, tokens)
    (queries_at, query_starts), (keys_at, key_starts) = _without_padding(is_query), _without_padding(attention_mask)
    packed = [
        it.transpose(1, 2)[at].transpose(0, 1) for it, at in ((query, queries_at), (key, keys_at), (value, keys_at))
    ]
    results = ops.attention(*packed, causal=causal, scale=scaling, query_starts=query_starts, key_starts=key_starts)
    out = query.new_empty(sequences, tokens, heads, head)
    out[queries_at] = results.transpose(0, 1)
    return out, None


def _without_padding(is_token: torch.Tensor) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The sequence and position of each token, with the padding last, and where each sequence starts among those.

    No shape depends on the mask's values, so the host need not wait for them.
    """
    order = torch.argsort(~is_token.flatten(), stable=True)
    starts = torch.nn.functional.pad(is_token.sum(1).cumsum(0), (1, 0)).to(torch.int32)
    return (order // is_token.shape[1], order % is_token.shape[1]), starts


def padding_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor | None:
    """Which of the keys so far are tokens, or None if there are no others."""
    config: type = options.get("config").__class__
    if not _leaves_its_mask_to_attention(config):
        raise NotImplementedError(f"tidegate's attention serves only models that support sdpa, not {config.__name__}'s")
    if options.get("local_size") or kv_offset:
        raise NotImplementedError("tidegate's attention has no sliding window, and no chunks")
    is_causal = mask_function is masking_utils.causal_mask_function
    if not is_causal and mask_function is not masking_utils.bidirectional_mask_function:
        raise NotImplementedError("tidegate's attention has no mask but a causal one and one of padding")
    seen = int(q_offset) + q_length if is_causal else kv_length
    if attention_mask is None:
        device = options.get("device")
        return None if seen == kv_length else torch.ones(batch_size, seen, dtype=torch.bool, device=device)
    if attention_mask.shape[1] < seen:
        raise ValueError(f"the attention mask has {attention_mask.shape[1]} columns, and there are {seen} keys")
    return None if seen == kv_length and attention_mask[:, :seen].all() else attention_mask[:, :seen]


@functools.cache
def _leaves_its_mask_to_attention(config: type) -> bool:
    """Other models apply a mask themselves, or do not say if they are causal. With none they would see every key."""
    models = [PreTrainedModel]
    for model in models:
        models += model.__subclasses__()
    return any(model._supports_sdpa for model in models if model.config_class is config)


AttentionInterface.register("tidegate", attention)
AttentionMaskInterface.register("tidegate", padding_mask)
