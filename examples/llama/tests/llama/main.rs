//! The example's tests. `TIDEGATE_DEVICE` picks their device, and a simulated one has all of its checks on.

mod command;
mod forward;
mod hub;
mod mock_hub;
mod real_model;
mod recorded;
mod reference;
mod refusals;
mod seeded;
mod text;

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use assert_cmd::Command;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate::DeviceSpec;

use crate::seeded::Seeded;

/// A model of which no size is a multiple of the padding, with `changes` to its config.
fn tiny(changes: Value) -> Seeded {
    let config = json!({
        "model_type": "llama", "vocab_size": 301, "hidden_size": 200, "intermediate_size": 330, "num_hidden_layers": 2,
        "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-4, "tie_word_embeddings": false,
        "rope_parameters": { "rope_type": "default", "rope_theta": 500.0 },
    });
    Seeded::new(merged(&config, &changes))
}

/// The same, saved in the usual way.
fn tiny_folder(changes: Value) -> TempDir {
    tiny(changes).save(Dtype::BF16, 1)
}

fn llama3_rope() -> Value {
    json!({
        "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    })
}

fn is_simulated() -> bool {
    DeviceSpec::from_env().unwrap() == DeviceSpec::Simulated
}

/// The command, which `LLAMA_BIN` names where cargo's build is not at hand.
fn program() -> OsString {
    env::var_os("LLAMA_BIN").unwrap_or(env!("CARGO_BIN_EXE_llama").into())
}

fn llama() -> Command {
    let mut command = Command::new(program());
    command.timeout(Duration::from_secs(900));
    command
}

fn llama_on(folder: &impl AsRef<Path>) -> Command {
    let mut command = llama();
    command.arg("--model").arg(folder.as_ref()).args(is_simulated().then_some("--check"));
    command
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)) && message.contains(cause), "{}: {message}", output.status);
    assert!(output.stdout.is_empty());
}

fn write_json(folder: &impl AsRef<Path>, name: &str, json: &Value) {
    fs::write(folder.as_ref().join(name), json.to_string()).unwrap();
}

/// An object with the keys of both, where `changes` wins.
fn merged(base: &Value, changes: &Value) -> Value {
    let keys = [base, changes].into_iter().filter_map(Value::as_object).flatten();
    keys.map(|(key, value)| (key, value.clone())).collect()
}

/// What `--json` prints for each prompt.
fn reports(command: &mut Command) -> Vec<Value> {
    let output = command.arg("--json").assert().success().get_output().stdout.clone();
    serde_json::Deserializer::from_slice(&output).into_iter().map(Result::unwrap).collect()
}
