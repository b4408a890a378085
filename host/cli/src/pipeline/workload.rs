//! What is exported, and the two ways to schedule it.

use std::fmt;
use std::time::Duration;

use crate::units::{Bytes, count};

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// At least one.
    pub layers: usize,
    /// At least one byte, and few enough that the whole cache can be counted.
    pub layer_size: Bytes,
    /// For each layer.
    pub compute: Duration,
    pub launching: Launching,
    /// One, or two if another process makes the overlapped run's copies.
    pub processes: usize,
}

/// How the overlapped run queues its layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launching {
    Eager,
    Graph,
}

impl Workload {
    pub fn cache_size(self) -> Bytes {
        Bytes(self.layer_size.0 * self.layers as u64)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", count(self.layers, "layer"), self.layer_size)?;
        f.write_str(if self.launching == Launching::Graph { ", in one graph" } else { "" })?;
        f.write_str(if self.processes > 1 { ", between two processes" } else { "" })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Schedule {
    /// Each layer is copied while later ones compute.
    Overlapped,
    /// Each layer is copied before the next computes.
    Serial,
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Overlapped => "overlapped",
            Self::Serial => "serial",
        })
    }
}
