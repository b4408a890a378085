//! Every choice that a simulation's seed makes.
//!
//! In a plain simulation, work waits until the host asks about it, and then all that the answer needs runs. An explored one
//! draws a bias from its seed, so that seeds differ in kind and not just in detail: uniform choices would almost never let one
//! stream fall far behind.

use std::time::Duration;

use fastrand::Rng;

use crate::sim::options::SimulationOptions;

/// How long work is left for the host's own calls to run, which replay exactly, before the background
/// thread takes it.
const GRACE: Duration = Duration::from_millis(2);
/// Long enough that a host which is only short of a core is not taken for one that has stopped asking.
const EXPLORED_GRACE: Duration = Duration::from_millis(250);

/// How many times less likely a sleep is to end than other work is to run.
const SLEEP_DIVISOR: u32 = 16;

#[derive(Default)]
pub struct Schedule {
    random: Rng,
    /// Apart from the rest, so that a launch's threads run in the same order however the streams have run.
    launches: Rng,
    /// Only an explored simulation has one.
    bias: Option<SchedulerBias>,
}

#[derive(Clone, Copy)]
struct SchedulerBias {
    /// The chance that one more operation runs when work is queued.
    run_early: f32,
    /// The chance that a query gives up instead of running one more.
    give_up: f32,
}

/// How likely a stream is to go next, against others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight(u32);

impl Weight {
    pub fn asleep(self) -> Self {
        Self(self.0 / SLEEP_DIVISOR)
    }
}

impl Schedule {
    pub fn new(&SimulationOptions { seed, is_explored, .. }: &SimulationOptions) -> Self {
        let mut random = Rng::with_seed(seed);
        let bias = is_explored.then(|| SchedulerBias {
            run_early: [0.02, 0.02, 0.4, 0.9][random.usize(..4)],
            give_up: [0.0, 0.1, 0.5, 0.8][random.usize(..4)],
        });
        Self { random, launches: Rng::with_seed(!seed), bias }
    }

    /// The seed for the order of one launch's threads.
    pub fn launch_seed(&mut self) -> u64 {
        self.launches.u64(..)
    }

    pub fn grace(&self) -> Duration {
        if self.bias.is_some() { EXPLORED_GRACE } else { GRACE }
    }

    pub fn stream_weight(&mut self) -> Weight {
        Weight(SLEEP_DIVISOR << if self.bias.is_some() { self.random.u32(..8) } else { 0 })
    }

    pub fn runs_early(&mut self) -> bool {
        self.bias.is_some_and(|bias| self.random.f32() < bias.run_early)
    }

    pub fn query_gives_up(&mut self) -> bool {
        self.bias.is_some_and(|bias| self.random.f32() < bias.give_up)
    }

    /// The index of one of `ready`. With none, nothing is drawn: how often a host polls in vain must not matter.
    pub fn pick<T>(&mut self, ready: &[(T, Weight)]) -> Option<usize> {
        if self.bias.is_none() {
            // Their weights are all the same.
            return (!ready.is_empty()).then(|| self.random.usize(..ready.len()));
        }
        let total: u64 = ready.iter().map(|(_, weight)| u64::from(weight.0)).sum();
        let mut left = self.random.u64(..=total.checked_sub(1)?);
        ready.iter().position(|(_, weight)| left.checked_sub(weight.0.into()).map(|rest| left = rest).is_none())
    }
}
