//! The command's options, and the ways in which a checkpoint can be saved.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::seeded::Seeded;
use crate::{llama_on, llama3_rope, reports, tiny, tiny_folder, write_json};

/// Each prompt's tokens and first logits.
fn outcome(folder: impl AsRef<Path>, arguments: &[&str]) -> Vec<[Value; 2]> {
    let reports = reports(llama_on(&folder).args(["--tokens", "5", "--prompt-ids", "5,6,7,300"]).args(arguments));
    reports.iter().map(|report| [report["token_ids"].clone(), report["first_top_logits"].clone()]).collect()
}

fn outcome_of(seeded: &Seeded) -> Vec<[Value; 2]> {
    outcome(seeded.save(Dtype::BF16, 1), &[])
}

#[test]
fn json_has_each_key_and_ids_can_be_written_in_any_usual_way() {
    let folder = tiny_folder(json!({}));
    let prompts = ["1,2", "[1, 2]", "1 2"].map(|ids| format!("--prompt-ids={ids}"));
    let reports = reports(llama_on(&folder).arg("--tokens=3").args(prompts));
    assert_eq!(reports.len(), 3);
    for report in &reports {
        assert_eq!((&report["prompt_ids"], &report["text"]), (&json!([1, 2]), &Value::Null));
        assert_eq!(report["token_ids"], reports[0]["token_ids"]);
        let logits = report["first_top_logits"].as_object().unwrap();
        let best = logits.iter().max_by(|a, b| a.1.as_f64().partial_cmp(&b.1.as_f64()).unwrap()).unwrap();
        assert_eq!((logits.len(), best.0), (5, &report["token_ids"][0].to_string()));
        assert!(report["first_token_ms"].as_f64() > Some(0.0) && report["ms_per_token"].as_f64() > Some(0.0));
    }
}

#[test]
fn text_is_printed_for_one_prompt_after_another() {
    let folder = tiny_folder(json!({}));
    let words = Value::from_iter((0..301).map(|token| (format!("w{token}"), token)));
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": { "type": "Whitespace" },
        "truncation": { "max_length": 1, "strategy": "LongestFirst", "stride": 0, "direction": "Right" },
        "model": { "type": "WordLevel", "vocab": words, "unk_token": "w0" },
    });
    write_json(&folder, "tokenizer.json", &tokenizer);
    let arguments = ["--tokens", "4", "--prompt", "w5 w6", "--prompt", "w9"];
    let reports = reports(llama_on(&folder).args(arguments));
    assert_eq!(reports[0]["prompt_ids"], json!([5, 6]));
    let [first, second] = [0, 1].map(|sequence| reports[sequence]["text"].as_str().unwrap());
    llama_on(&folder).args(arguments).assert().success().stdout(format!("w5 w6 {first}\nw9 {second}\n"));
}

#[test]
fn every_number_type_and_any_number_of_shards_give_the_same() {
    let seeded = tiny(json!({}));
    let expected = outcome_of(&seeded);
    assert_eq!(outcome(seeded.save(Dtype::F16, 3), &[]), expected);
    assert_eq!(outcome(seeded.save(Dtype::F32, 2), &[]), expected);
}

#[test]
fn old_spellings_of_the_config_give_the_same_as_new() {
    let mut seeded = tiny(json!({ "hidden_size": 192, "num_key_value_heads": 3, "rope_parameters": llama3_rope() }));
    let expected = outcome_of(&seeded);

    (seeded.config["rope_scaling"], seeded.config["eos_token_id"]) = (json!({}), json!(-1));
    assert_eq!(outcome_of(&seeded), expected);

    let config = seeded.config.as_object_mut().unwrap();
    let mut rope = config.remove("rope_parameters").unwrap().as_object().unwrap().clone();
    config.retain(|key, _| !["head_dim", "num_key_value_heads", "tie_word_embeddings"].contains(&key.as_str()));
    config.extend([("rope_theta".into(), rope.remove("rope_theta").unwrap()), ("rope_scaling".into(), Value::Null)]);
    assert_ne!(outcome_of(&seeded), expected);

    rope.remove("rope_type");
    seeded.config["max_position_embeddings"] = rope.remove("original_max_position_embeddings").unwrap();
    for key in ["rope_type", "type"] {
        seeded.config["rope_scaling"] = rope.clone().into();
        seeded.config["rope_scaling"][key] = "llama3".into();
        let folder = seeded.save(Dtype::BF16, 1);
        // As an editor on Windows saves it.
        fs::write(folder.path().join("config.json"), format!("\u{feff}{:#}", seeded.config).replace('\n', "\r\n"))
            .unwrap();
        assert_eq!(outcome(folder, &[]), expected);
    }
}

#[test]
fn tied_weights_can_be_saved_under_either_name() {
    let mut seeded = tiny(json!({ "tie_word_embeddings": true }));
    let expected = outcome_of(&seeded);
    let embedding = seeded.tensors.remove("model.embed_tokens.weight").unwrap();
    seeded.tensors.insert("lm_head.weight".into(), embedding);
    assert_eq!(outcome_of(&seeded), expected);
}

#[test]
fn the_generation_config_s_end_tokens_come_before_the_config_s() {
    let mut seeded = tiny(json!({}));
    let whole = outcome_of(&seeded)[0][0].as_array().unwrap().clone();
    seeded.config["eos_token_id"] = whole[0].clone();
    let folder = seeded.save(Dtype::BF16, 1);
    assert_eq!(outcome(&folder, &[])[0][0], json!(whole[..1]));
    write_json(&folder, "generation_config.json", &json!({ "eos_token_id": [999, whole[1]] }));
    assert_eq!(outcome(&folder, &[])[0][0], json!(whole[..2]));
    assert_eq!(outcome(&folder, &["--ignore-eos"])[0][0], json!(whole));
}

#[test]
fn a_seed_fixes_the_draws_and_a_second_process_changes_nothing() {
    let (folder, long) = (tiny_folder(json!({})), format!("{:?}", Vec::from_iter(0..100)));
    let with = |more: &[&str]| outcome(&folder, &[&["--prompt-ids", &long, "--temperature", "1"], more].concat());
    let expected = with(&["--seed", "1"]);
    assert_eq!(with(&["--seed", "1", "--disaggregate"]), expected);
    assert_ne!(with(&["--seed", "2"]), expected);
}
