//! Sequences of allocations and frees: the same ones that `peers/allocators.cpp` gives other allocators.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};

use flate2::read::GzDecoder;

/// The recorded traces, in `benches/traces`.
pub const TRACES: [&str; 8] = [
    "gpt2-train",
    "llama-decode",
    "resnet50-prefetch",
    "bert-checkpoint",
    "sage-sampled",
    "moe-decode",
    "vit-resolutions",
    "large-blocks",
];

/// Allocating into a slot, or freeing what the slot holds.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The bytes to allocate, or none to free.
    pub bytes: Option<usize>,
    /// Which block it is.
    pub slot: u32,
    /// Which stream it is on.
    pub stream: u32,
}

/// One mebibyte, allocated and freed `pairs` times.
pub fn same_size(pairs: usize) -> Vec<Step> {
    [Some(1 << 20), None].map(|bytes| Step { bytes, slot: 0, stream: 0 }).repeat(pairs)
}

/// Random replacement among `live` blocks, with sizes log-uniform from 256 bytes to `largest`. The
/// blocks are spread over `streams` streams.
pub fn churn(live: u32, rounds: usize, largest: usize, streams: u32, seed: u64) -> Vec<Step> {
    let (mut sizes, mut slots) = (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(!seed));
    let free = |slot| Step { bytes: None, slot, stream: slot % streams };
    let mut fill = |slot| Step {
        bytes: Some((8.0 + sizes.f64() * ((largest as f64).log2() - 8.0)).exp2() as usize),
        ..free(slot)
    };
    let mut steps: Vec<_> = (0..live).map(&mut fill).collect();
    steps.extend((0..rounds).map(|_| slots.u32(..live)).flat_map(|slot| [free(slot), fill(slot)]));
    steps.extend((0..live).map(free));
    steps
}

/// One of [`TRACES`].
pub fn trace(name: &str) -> Vec<Step> {
    let file = File::open(format!("benches/traces/{name}.csv.gz")).expect("benchmarks run from the repository's root");
    let step = |row: String| {
        let [op, id, size, stream] = row.split(',').collect::<Vec<_>>()[..] else { panic!("bad row: {row}") };
        Step {
            bytes: (op == "alloc").then(|| size.parse().unwrap()),
            slot: id.parse().unwrap(),
            stream: stream.parse().unwrap(),
        }
    };
    let mut steps: Vec<_> =
        BufReader::new(GzDecoder::new(file)).lines().skip(1).map(Result::unwrap).map(step).collect();
    // A pass must leave nothing behind for the next.
    let last_of_each: BTreeMap<_, _> = steps.iter().map(|step| (step.slot, *step)).collect();
    steps.extend(
        last_of_each.into_values().filter(|step| step.bytes.is_some()).map(|step| Step { bytes: None, ..step }),
    );
    steps
}
