//! What cannot be run is refused, with the cause.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;
use tidegate::bf16;

use crate::{assert_fails, llama_on, merged, reports, tiny, tiny_folder, write_json};

const PROMPT: &[&str] = &["--prompt-ids", "1,2", "--tokens", "1"];

#[track_caller]
fn assert_refused(folder: impl AsRef<Path>, arguments: &[&str], cause: &str) {
    assert_fails(llama_on(&folder).args(arguments), cause);
}

#[test]
fn another_kind_of_model_is_refused() {
    let (seeded, rope) = (tiny(json!({})), "rope_parameters");
    let folder = seeded.save(Dtype::BF16, 1);
    for (key, value, cause) in [
        ("model_type", json!("gpt2"), "is \"gpt2\", and only \"llama\""),
        ("head_dim", json!(80), "the head size is 80"),
        ("num_key_value_heads", json!(2), "3 attention heads cannot share 2"),
        ("num_attention_heads", json!(0), "expected a nonzero"),
        ("hidden_act", json!("gelu"), "`hidden_act` is \"gelu\""),
        ("attention_bias", json!(true), "`attention_bias`"),
        ("mlp_bias", json!(true), "`mlp_bias`"),
        ("is_causal", json!(false), "`is_causal` is false"),
        ("eos_token_id", json!("end"), "`eos_token_id` is wrong"),
        ("quantization_config", json!({ "bits": 4 }), "`quantization_config`"),
        ("transformers_weights", json!("other.safetensors"), "`transformers_weights`"),
        ("repetition_penalty", json!(0), "`repetition_penalty` must be positive"),
        ("layer_types", json!(["linear_attention", "full_attention"]), "`layer_types`"),
        (rope, json!({ "rope_type": "yarn" }), "the rope scaling is yarn"),
        (rope, json!({ "rope_type": "llama3" }), "`factor` is missing"),
        (rope, json!({ "rope_theta": -1 }), "must be positive"),
        (rope, json!({ "partial_rotary_factor": 0.5 }), "`partial_rotary_factor`"),
        ("hidden_size", json!(4_000_000_000u32), "has the shape [301, 200], and the config says [301, 4000000000]"),
        ("num_hidden_layers", json!(4_000_000_000u32), "no tensor `model.layers.2."),
        ("num_hidden_layers", json!(1), "`model.layers.1."),
    ] {
        write_json(&folder, "config.json", &merged(&seeded.config, &json!({ key: value })));
        assert_refused(&folder, PROMPT, cause);
    }
}

#[test]
fn a_damaged_or_missing_file_is_named() {
    const SHARD: &str = "model-00002-of-00002.safetensors";
    let folder = tiny(json!({})).save(Dtype::BF16, 2);
    for name in ["config.json", "model.safetensors.index.json", SHARD] {
        let file = folder.path().join(name);
        let whole = fs::read(&file).unwrap();
        for damaged in [&whole[..whole.len() - 1], &whole[..20], &[], b"version 1\noid sha256:00\nsize 9\n"] {
            fs::write(&file, damaged).unwrap();
            assert_refused(&folder, PROMPT, name);
        }
        fs::remove_file(&file).unwrap();
        assert_refused(&folder, PROMPT, name);
        fs::write(&file, whole).unwrap();
    }
    assert_refused(&folder, &["--prompt", "text"], "no tokenizer.json, so use --prompt-ids");
    fs::write(folder.path().join("tokenizer.json"), "{").unwrap();
    assert_refused(&folder, &["--prompt", "text"], "tokenizer.json");
    assert_refused(folder.path().join("absent"), PROMPT, "absent is not a folder");
}

#[test]
fn weights_that_are_missing_or_not_numbers_or_not_llama_s_are_refused() {
    let mut seeded = tiny(json!({}));
    assert_refused(seeded.save(Dtype::I16, 1), PROMPT, "is I16, and only BF16, F16 and F32");

    let mut damaged = seeded.clone();
    damaged.tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1[7] = bf16::NAN;
    assert_refused(damaged.save(Dtype::BF16, 1), PROMPT, "`model.layers.1.mlp.up_proj.weight` has a NaN");

    let mut biased = seeded.clone();
    biased.tensors.insert("model.layers.0.self_attn.k_proj.bias".into(), (vec![64], vec![bf16::ONE; 64]));
    assert_refused(biased.save(Dtype::BF16, 1), PROMPT, "k_proj.bias`");

    seeded.tensors.remove("lm_head.weight");
    assert_refused(seeded.save(Dtype::BF16, 1), &[PROMPT, &["--disaggregate"]].concat(), "no tensor `lm_head.weight`");
}

#[test]
fn a_bad_prompt_is_refused_and_one_that_just_fits_is_not() {
    let folder = tiny_folder(json!({ "max_position_embeddings": 4 }));
    llama_on(&folder).args(["--prompt-ids", "1,2,3", "--tokens", "2"]).assert().success();
    for (ids, tokens, cause) in [
        ("1,2,3", "3", "too long: its 3 tokens and 3 new ones do not fit the model's context of 4"),
        ("1,2,3,4,5", "1", "too long"),
        ("1,2", "18446744073709551615", "too long"),
        ("", "1", "the prompt is empty"),
        ("301", "1", "has token 301"),
        ("1,x", "1", "`x` is not a token's id"),
    ] {
        assert_refused(&folder, &["--prompt-ids", ids, "--tokens", tokens], cause);
    }
    assert_refused(&folder, &[PROMPT, &["--temperature", "-1"]].concat(), "zero or more");
}

#[test]
fn a_tensor_in_two_shards_is_refused() {
    let seeded = tiny(json!({}));
    let (whole, shards) = (seeded.save(Dtype::BF16, 1), seeded.save(Dtype::BF16, 2));
    fs::copy(whole.path().join("model.safetensors"), shards.path().join("model-00001-of-00002.safetensors")).unwrap();
    assert_refused(&shards, PROMPT, "is in more than one shard");
}

#[test]
fn a_models_top_k_and_top_p_are_defaults_and_its_other_cutoffs_are_refused_unless_ignored() {
    let (folder, drawing) = (tiny_folder(json!({})), ["--prompt-ids", "1,2", "--temperature", "1"]);
    let tokens =
        |more: &[&str]| reports(llama_on(&folder).args(drawing).arg("--tokens=4").args(more))[0]["token_ids"].take();
    let expected = tokens(&[]);
    write_json(&folder, "generation_config.json", &json!({ "top_k": 0, "top_p": 1.0, "temperature": 0.1 }));
    assert_eq!(tokens(&[]), expected);

    for (key, value, [option, none]) in [("top_k", json!(2), ["--top-k", "0"]), ("top_p", json!(0.1), ["--top-p", "1"])]
    {
        write_json(&folder, "generation_config.json", &json!({}));
        let cut_off = tokens(&[option, &value.to_string()]);
        assert_ne!(cut_off, expected);
        write_json(&folder, "generation_config.json", &json!({ key: value }));
        assert_eq!(
            [tokens(&[]), tokens(&[option, none]), tokens(&["--full-softmax"])],
            [&cut_off, &expected, &expected].map(Clone::clone)
        );
    }
    assert_refused(&folder, &[&drawing[..], &["--top-p", "1.5"]].concat(), "must be from 0 to 1");

    for key in ["min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"] {
        write_json(&folder, "generation_config.json", &json!({ key: 0.5 }));
        assert_refused(&folder, &drawing, &format!("`{key}` is 0.5"));
    }
    assert_refused(&folder, &drawing, "--full-softmax");
    assert_eq!(tokens(&["--full-softmax"]), expected);
}

#[test]
fn a_tokenizer_that_is_refused_does_not_stop_a_prompt_of_ids() {
    let folder = tiny_folder(json!({}));
    write_json(&folder, "tokenizer.json", &json!({ "model": { "type": "BPE", "vocab": { "a": 0 }, "merges": [] } }));
    write_json(&folder, "tokenizer_config.json", &json!({ "tokenizer_class": "T5Tokenizer" }));
    assert_refused(&folder, &["--prompt", "a"], "`tokenizer_class` is T5Tokenizer");
    assert!(reports(llama_on(&folder).args(PROMPT))[0]["text"].is_null());
}
