//! Why an export failed.

use super::workload::{Schedule, Workload};
use crate::units::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Device(#[from] tidegate::Error),
    #[error("{workload} need {needed} of host memory, and {available} is available; lower --layers or --layer-size")]
    HostMemory { workload: Workload, needed: Bytes, available: Bytes },
    #[error("the {schedule} run exported layer {layer} wrongly: byte {offset} is {found}, not {expected}")]
    WrongByte { schedule: Schedule, layer: usize, offset: usize, found: u8, expected: u8 },
    #[error("the second process failed: {0}")]
    Consumer(String),
    #[error("the two processes could not talk: {0}")]
    Process(#[from] std::io::Error),
}
