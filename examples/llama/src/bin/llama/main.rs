//! The command `llama`: its options, and the steps of a run.

mod hub;
mod output;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use llama::config::{Config, Cutoffs};
use llama::disaggregate::{self, Prefiller};
use llama::generate::{Request, Sampling, generate};
use llama::model::Model;
use llama::tokenizer::Tokenizer;
use tidegate::{Device, DeviceSpec, Simulation, SimulationOptions};

use crate::output::Printer;

/// Continues text with a Llama language model, on kernels written in Rust.
///
/// It runs on a GPU in a build with `--features cuda`, and otherwise on the simulated device. TIDEGATE_DEVICE picks another.
#[derive(Parser)]
struct Options {
    /// A folder that transformers has saved, or a name on the Hugging Face Hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// The text to continue. Repeat it for a batch
    #[arg(long, allow_hyphen_values = true, required_unless_present_any = ["prompt_ids", "serve_prefill"])]
    prompt: Vec<String>,
    /// The same as token ids, such as 504,3575,282, which needs no tokenizer
    #[arg(long, conflicts_with = "prompt", value_name = "IDS", value_parser = parse_ids)]
    prompt_ids: Vec<Vec<u32>>,
    /// The most tokens to add to each prompt
    #[arg(long, default_value = "32", value_parser = parse_count)]
    tokens: NonZeroUsize,
    /// Go on after a token that ends a text
    #[arg(long)]
    ignore_eos: bool,
    /// Zero always picks the likeliest token, and more picks at random
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true, value_parser = parse_temperature)]
    temperature: f32,
    /// Pick only among the K likeliest tokens, or with 0, among all. The default is the model's
    #[arg(long, value_name = "K", requires = "temperature")]
    top_k: Option<usize>,
    /// Pick only among the fewest likeliest that have this share of the probability. The default is the model's
    #[arg(long, value_name = "P", requires = "temperature", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Ignore the model's own top_k, top_p and other cutoffs
    #[arg(long)]
    full_softmax: bool,
    /// Fixes the random picks
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run the prompts in a second process, and take each layer's pages from it as they finish
    #[arg(long)]
    disaggregate: bool,
    /// Run on the simulated device with all of its checks on
    #[arg(long)]
    check: bool,
    /// Print a line of JSON for each prompt, with its tokens and times
    #[arg(long)]
    json: bool,
    /// Be the second process of --disaggregate
    #[arg(long, hide = true)]
    serve_prefill: bool,
}

fn parse_count(text: &str) -> Result<NonZeroUsize> {
    text.parse().ok().context("give a whole number, of at least 1")
}

fn parse_ids(list: &str) -> Result<Vec<u32>> {
    let ids = list.split(|it: char| it.is_whitespace() || ",[]".contains(it)).filter(|id| !id.is_empty());
    ids.map(|id| id.parse().with_context(|| format!("`{id}` is not a token's id"))).collect()
}

fn parse_temperature(text: &str) -> Result<f32> {
    let temperature: f32 = text.parse()?;
    ensure!(temperature.is_finite() && temperature >= 0.0, "it must be zero or more");
    Ok(temperature)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Err(error) if error.downcast_ref().is_none_or(|it: &io::Error| it.kind() != io::ErrorKind::BrokenPipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

async fn run(options: Options) -> Result<()> {
    let (device, folder) = (open_device(options.check)?, hub::folder_of(&options.model)?);
    let config = Config::read(&folder)?;
    if options.serve_prefill {
        return disaggregate::serve(&Model::load(&device, config, &folder)?);
    }

    let tokenizer = match Tokenizer::read(&folder) {
        Err(error) if options.prompt.is_empty() => {
            eprintln!("warning: {error:#}; going on with ids alone");
            None
        }
        outcome => outcome?,
    };
    let mut prompts = options.prompt_ids;
    for text in &options.prompt {
        prompts.push(tokenizer.as_ref().context("the model has no tokenizer.json, so use --prompt-ids")?.encode(text)?);
    }
    let request = Request {
        prompts,
        tokens: options.tokens,
        sampling: Sampling { seed: options.seed, temperature: options.temperature },
        ignore_end: options.ignore_eos,
        cutoffs: Cutoffs { top_k: options.top_k, top_p: options.top_p },
        ignore_cutoffs: options.full_softmax,
    };
    request.check(&config)?;

    let prefiller = options.disaggregate.then(|| spawn_prefiller(&folder, options.check)).transpose()?;
    let model = Model::load(&device, config, &folder)?;
    let prefiller = prefiller.map(Prefiller::ready).transpose()?;

    let mut printer = Printer::new(tokenizer.as_ref(), &request.prompts);
    let continuations =
        generate(&model, &request, prefiller, |now| if options.json { Ok(()) } else { printer.show(now) }).await?;
    if options.json {
        for (prompt, continuation) in request.prompts.iter().zip(&continuations) {
            output::print_json(tokenizer.as_ref(), prompt, continuation)?;
        }
    } else if let Some(time) = continuations.iter().find_map(|it| it.token_time()) {
        let first = continuations[0].first_token_time;
        eprintln!("{first:.2?} to the first token, then {time:.2?} for each, on {device}");
    }
    Ok(())
}

fn open_device(check: bool) -> Result<Device> {
    let spec = if check { DeviceSpec::Simulated } else { DeviceSpec::from_env()? };
    let checks = SimulationOptions::new().race_checker(check).kernel_checker(check).strict(check);
    Ok(if spec == DeviceSpec::Simulated { Simulation::new(checks)?.devices()[0].clone() } else { Device::open(spec)? })
}

fn spawn_prefiller(folder: &Path, check: bool) -> Result<Prefiller> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("--serve-prefill").arg("--model").arg(folder).args(check.then_some("--check"));
    Prefiller::spawn(command)
}
