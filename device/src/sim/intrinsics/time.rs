//! Clocks and sleeps. Outside a launch, they are in real time.

use std::panic::Location;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::backend::run;
use crate::backend::scheduler::{Idling, suspend};

pub use global_timer as clock;

#[track_caller]
pub fn global_timer() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let site = Location::caller();
    run::yield_if(|run| run.idle(Idling::Poll, site));
    run::with(|run| run.progress.nanos).unwrap_or_else(|| START.elapsed().as_nanos() as u64)
}

#[track_caller]
pub fn nanosleep(nanos: u32) {
    let site = Location::caller();
    match run::with(|run| run.block.threads.requeue(run.thread, &mut run.schedule)) {
        Some(()) => suspend(),
        None => std::thread::sleep(Duration::from_nanos(nanos.into())),
    }
    run::yield_if(|run| run.idle(Idling::Sleep { nanos }, site));
}
