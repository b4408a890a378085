"""Models of the transformers library, with seeded weights, on our attention."""

from typing import Any

import pytest
import torch
import transformers

import tidegate.transformers  # noqa: F401

SIZES = {"vocab_size": 100, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
PADDINGS = {
    "none": [[1] * 6] * 3,
    "left": [[1] * 6, [0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 1]],
    "holes": [[1, 1, 0, 0, 1, 1], [0, 1, 0, 1, 0, 1], [1] * 6],
}


def model_of(config: Any, device: str, auto: Any = transformers.AutoModelForCausalLM) -> Any:
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float16, attn_implementation="tidegate").to(device).eval()


def llama(device: str, **more: Any) -> Any:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return model_of(transformers.LlamaConfig(**SIZES, **heads, initializer_range=0.1, pad_token_id=0, **more), device)


def tokens(device: str) -> torch.Tensor:
    return torch.randint(3, 100, (3, 6), generator=torch.Generator().manual_seed(1)).to(device)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_model_gives_the_tokens_that_it_does_on_pytorchs_attention(device: str, padding: str, cache: str) -> None:
    model, mask, results = llama(device), torch.tensor(PADDINGS[padding], device=device), []
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    for attention in ("tidegate", "sdpa"):
        model.set_attn_implementation(attention)
        results.append(
            model.generate(tokens(device), attention_mask=mask, max_new_tokens=8, cache_implementation=cache, **options)
        )
    assert results[0].sequences.tolist() == results[1].sequences.tolist()
    torch.testing.assert_close(results[0].logits, results[1].logits, rtol=0.02, atol=0.03)


@torch.no_grad()
def test_an_encoder_with_padding_on_the_right_agrees_too(device: str) -> None:
    model = model_of(transformers.BertConfig(**SIZES, num_attention_heads=2), device, transformers.AutoModel)
    mask = torch.tensor(PADDINGS["left"], device=device).flip(1)
    ours = model(tokens(device), mask).last_hidden_state
    model.set_attn_implementation("sdpa")
    torch.testing.assert_close(ours, model(tokens(device), mask).last_hidden_state, rtol=0.01, atol=0.01)


def test_what_it_cannot_do_is_refused_by_name(device: str) -> None:
    windowed = transformers.MistralConfig(**SIZES, num_attention_heads=4, num_key_value_heads=2, sliding_window=3)
    packed = torch.tensor([[0, 1, 2, 0, 1, 2]] * 3, device=device)
    with pytest.raises(NotImplementedError, match="no gradients"):
        llama(device)(tokens(device))
    for call, name in [
        (lambda x: llama(device, attention_dropout=0.1).train()(x), "no dropout"),
        (lambda x: model_of(transformers.XGLMConfig(**SIZES, attention_heads=4), device)(x), "XGLMConfig"),
        (lambda x: model_of(windowed, device)(x), "no sliding window"),
        (lambda x: llama(device)(x, attention_mask=x.new_ones(3, 1, 6, 6, dtype=torch.bool)), "no mask but"),
        (lambda x: llama(device)(x, position_ids=packed, use_cache=False), "no mask but"),
    ]:
        with torch.no_grad(), pytest.raises(NotImplementedError, match=name):
            call(tokens(device))
