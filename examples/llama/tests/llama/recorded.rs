//! The keys of a checkpoint's files, beside what `tests/record` has seen transformers do with them.

use std::fs;

use llama::config::Config;
use llama::tokenizer::Tokenizer;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_fails, llama_on, merged, reports, write_json};

fn models() -> Value {
    include_str!("recorded/models.json").parse().unwrap()
}

pub fn texts() -> Value {
    include_str!("recorded/texts.json").parse().unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// The recorded model, with `changes` to its config.
fn model(changes: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.safetensors"), include_bytes!("recorded/model.safetensors")).unwrap();
    write_json(&folder, "config.json", &merged(&models()["config"], changes));
    folder
}

fn check_model(case: &Value, arguments: &[&str]) {
    let folder = model(&case["config"]);
    if !case["generation"].is_null() {
        write_json(&folder, "generation_config.json", &case["generation"]);
    }
    let mut command = llama_on(&folder);
    command.args(items(&case["prompts"]).iter().map(|prompt| format!("--prompt-ids={prompt}")));
    command.arg(format!("--tokens={}", case["tokens"])).args(arguments);
    match case["refused"].as_str() {
        Some(key) => assert_fails(&mut command, &format!("`{key}`")),
        None => {
            let tokens = Value::from_iter(reports(&mut command).iter_mut().map(|it| it["token_ids"].take()));
            assert_eq!(tokens, case["token_ids"], "with {}", case["name"]);
        }
    }
}

#[test]
fn each_config_gives_the_tokens_of_transformers_or_is_refused_by_its_key() {
    items(&models()["cases"]).iter().for_each(|case| check_model(case, &[]));
}

#[test]
fn a_penalty_counts_a_prompt_that_another_process_has_run() {
    let models = models();
    check_model(items(&models["cases"]).iter().find(|case| case["name"] == "a penalty").unwrap(), &["--disaggregate"]);
}

#[test]
fn each_tokenizer_gives_the_tokens_and_the_text_of_transformers_or_is_refused_by_its_key() {
    let texts = texts();
    for case in items(&texts["cases"]) {
        let (files, saved) = (&case["files"], &texts["tokenizers"][case["tokenizer"].as_str().unwrap()]);
        let folder = model(&files["config.json"]);
        for (name, json) in files.as_object().unwrap().iter().filter(|(name, _)| *name != "config.json") {
            write_json(&folder, name, json);
        }
        write_json(&folder, "tokenizer.json", &merged(saved, &files["tokenizer.json"]));
        if let Some(key) = case["refused"].as_str() {
            assert_fails(llama_on(&folder).args(["--prompt", "a"]), &format!("`{key}`"));
            continue;
        }
        let tokenizer = Tokenizer::read(folder.path()).unwrap().unwrap();
        for (number, prompt) in items(&texts["prompts"]).iter().enumerate() {
            let ids = tokenizer.encode(prompt.as_str().unwrap()).unwrap();
            let expected = json!([case["ids"][number], case["texts"][number]]);
            assert_eq!(json!([ids, tokenizer.decode(&ids).unwrap()]), expected, "{prompt} with {}", case["name"]);
        }
    }
}

#[test]
fn a_prompt_that_code_llama_would_rearrange_is_refused() {
    let folder = model(&json!({ "tokenizer_class": "CodeLlamaTokenizer" }));
    write_json(&folder, "tokenizer.json", &texts()["tokenizers"]["sentencepiece"]);
    assert_fails(llama_on(&folder).args(["--prompt", "a<FILL_ME>b"]), "`fill_token`");
}

/// Whether a key is refused as unknown, in a checkpoint that this version of transformers saved.
fn is_unknown(of: &str, key: &str, version: &Value) -> bool {
    let (saved_by, keys) = (json!({ "transformers_version": version }), json!({ key: "x" }));
    let folder = model(&match of {
        "config" => merged(&keys, &saved_by),
        "rope" => merged(&json!({ "rope_parameters": keys }), &saved_by),
        _ => saved_by.clone(),
    });
    let outcome = match of {
        "tokenizer" => {
            write_json(&folder, "tokenizer.json", &texts()["tokenizers"]["bytes"]);
            write_json(&folder, "tokenizer_config.json", &keys);
            Tokenizer::read(folder.path()).map(drop)
        }
        _ => {
            if of == "generation" {
                write_json(&folder, "generation_config.json", &merged(&keys, &saved_by));
            }
            Config::read(folder.path()).map(drop)
        }
    };
    outcome.is_err_and(|error| format!("{error:#}").contains(&format!("`{key}` is not a key")))
}

#[test]
fn every_key_that_transformers_reads_is_accounted_for_and_a_later_version_s_is_refused() {
    let (recorded, later) = (include_str!("recorded/keys.json").parse::<Value>().unwrap(), json!("9.0.0.dev0"));
    for case in items(&recorded["cases"]) {
        let (of, keys) = (case["of"].as_str().unwrap(), items(&case["keys"]).iter().filter_map(Value::as_str));
        assert_eq!(Vec::from_iter(keys.filter(|key| is_unknown(of, key, &later))), [""; 0], "of the {of}");
        assert!(is_unknown(of, "novelty", &later));
        assert!(!is_unknown(of, "novelty", &recorded["transformers_version"]));
    }
}
