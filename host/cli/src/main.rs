//! The `tidegate` command: its arguments, and how it ends. It uses only the library's public API.

mod html;
mod info;
mod output;
mod pipeline;
mod replay;
mod trace;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tidegate::DeviceSpec;

use crate::output::BadUsage;

/// Stream-safe GPU memory, shown at work on a GPU or on the simulated device.
#[derive(Parser)]
#[command(name = "tidegate", version)]
struct Arguments {
    /// sim, cuda or cuda:N [default: $TIDEGATE_DEVICE, else cuda:0 in a build with CUDA, else sim]
    #[arg(long, global = true, display_order = 100)]
    device: Option<DeviceSpec>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Export a KV cache layer by layer while later layers compute, and time it against doing both in turn
    Pipeline(pipeline::Options),
    /// The second process of `pipeline --processes 2`
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    PipelineConsumer(pipeline::consumer::Options),
    /// Run an allocation trace through the allocator, and report the memory that it needed
    Replay(replay::Options),
    /// List the devices, what each has, and why it lacks the rest; with --device, that one alone
    Info(info::Options),
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    // Unlike `eprintln!`, this does not panic when nobody is reading.
    _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::from(if error.is::<BadUsage>() { 2 } else { 1 })
}

fn run(Arguments { device: flag, command }: Arguments) -> Result<()> {
    let device = flag.map_or_else(DeviceSpec::from_env, Ok).map_err(|error| BadUsage(error.to_string()))?;
    match command {
        Command::Pipeline(options) => pipeline::run(device, &options),
        #[cfg(target_os = "linux")]
        Command::PipelineConsumer(options) => pipeline::consumer::run(device, &options),
        Command::Replay(options) => replay::run(device, &options),
        Command::Info(options) => info::run(device, flag.is_some(), &options),
    }
}
