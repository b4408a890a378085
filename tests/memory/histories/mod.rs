//! Long random histories at the scale of a card, in which every refusal must be one that the promise allows.
//!
//! `TIDEGATE_HISTORY_SECONDS` says for how long to start new ones, and `TIDEGATE_HISTORY_SEED` which comes first.

mod audit;
mod player;

use std::env;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate::{Device, Result};

use self::audit::{Counts, Log};
use self::player::{Player, Shape};
use crate::helpers::in_parallel;
use crate::support::{GIB, GRANULE, MIB, extend_deadline, on_device, touched};

/// Each number of threads comes up once in this many seeds, and that many are always played.
const THREADS: [usize; 4] = [1, 4, 1, 8];

fn variable(name: &str) -> u64 {
    env::var(name).map_or(0, |value| value.parse().unwrap_or_else(|_| panic!("{name} is a number, not {value}")))
}

#[test]
fn a_request_is_refused_only_if_it_cannot_fit() {
    let (length, first) =
        (Duration::from_secs(variable("TIDEGATE_HISTORY_SECONDS")), variable("TIDEGATE_HISTORY_SEED"));
    extend_deadline(length);
    on_device(move |device| {
        let (start, mut counts) = (Instant::now(), Counts::default());
        for seed in (first..).take_while(|seed| seed - first < THREADS.len() as u64 || start.elapsed() < length) {
            // A simulated device's addresses are the host's, and a new one has none reserved.
            let device = if device.id().is_simulated() { Device::simulated()? } else { device.clone() };
            play(&device, seed, &mut counts)?;
        }
        println!("{counts}");
        assert!(counts.refusals > 0 && counts.refusals < counts.requests / 2, "the histories miss the limit: {counts}");
        Ok(())
    });
}

fn play(device: &Device, seed: u64, counts: &mut Counts) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let (most, steps) = if device.id().is_simulated() { (80 * GIB, 4000) } else { (8 * GIB, 1000) };
    let threads = THREADS[seed as usize % THREADS.len()];
    let most = most >> random.u32(..4);
    let shape = Shape { limit: random.usize(64 * MIB..=most), steps: steps / threads, threads };

    let log = Log::default();
    log.set_limit(device, shape.limit)?;
    let players = (0..threads).map(|number| Player::new(device, &log, shape, number, random.fork()));
    let survivors = in_parallel(players.collect::<Result<Vec<_>>>()?, Player::play)?;
    log.audit(threads == 1, counts).unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));

    // What the survivors leave of the limit is all there to be had, and trimming leaves only them.
    let in_use = touched(survivors.iter().flatten());
    device.set_memory_limit(Some(in_use + shape.limit))?;
    let rest = device.stream()?.alloc::<u8>(shape.limit / GRANULE * GRANULE);
    rest.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    device.synchronize()?;
    device.trim()?;
    assert_eq!(device.memory_stats().held_bytes, in_use, "seed {seed}");
    Ok(())
}
