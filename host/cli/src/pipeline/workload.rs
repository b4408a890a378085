//! What is exported, as the command line gives it.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;

use crate::output::BadUsage;
use crate::units::{Bytes, count};

const MOST_LAYERS: u64 = 65_536;
/// More compute than this in one run is taken for a slip in the unit.
const MOST_COMPUTE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, clap::Args)]
pub struct Workload {
    /// How many layers the model has
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_LAYERS))]
    pub layers: usize,

    /// Each layer's part of the cache: bytes, or a size such as 32MiB (1024s) or 32MB (1000s)
    #[arg(long, value_name = "SIZE", default_value = "32MiB")]
    pub layer_size: Bytes,

    /// How long each layer computes, such as 1ms or 250us
    #[arg(long, value_name = "TIME", default_value = "1ms", value_parser = humantime::parse_duration)]
    pub compute: Duration,

    /// Capture the layers once as a CUDA graph, and replay that in the overlapped run
    #[arg(long)]
    pub graph: bool,

    /// With 2, a second process copies the layers in the overlapped run
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=if cfg!(target_os = "linux") { 2 } else { 1 }))]
    pub processes: usize,
}

impl Workload {
    /// Refuses what the parser lets through, and what the other methods cannot take.
    pub fn check(self) -> Result<()> {
        ensure!(self.layer_size.0 > 0, BadUsage("--layer-size must be at least 1 byte".into()));
        let too_large = "--layers times --layer-size is more bytes than 64 bits can count";
        ensure!(self.layer_size.0.checked_mul(self.layers as u64).is_some(), BadUsage(too_large.into()));
        let too_long = format!("--layers times --compute must be at most {} seconds", MOST_COMPUTE.as_secs());
        ensure!(self.compute <= MOST_COMPUTE / self.layers as u32, BadUsage(too_long));
        Ok(())
    }

    pub fn cache_size(self) -> Bytes {
        Bytes(self.layer_size.0 * self.layers as u64)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", count(self.layers, "layer"), self.layer_size)?;
        f.write_str(if self.graph { ", in one graph" } else { "" })?;
        f.write_str(if self.processes > 1 { ", between two processes" } else { "" })
    }
}
