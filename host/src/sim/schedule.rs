//! Every choice that a simulation's seed makes.
//!
//! A plain simulation is prompt: work waits until the host asks about it, and then all that the answer
//! needs runs. An erratic one draws a temperament from its seed, so that seeds differ in kind and not
//! just in detail: uniform choices would almost never let one stream fall far behind.

use std::time::Duration;

use fastrand::Rng;

/// How long work is left for the host's own calls to run, which replay exactly, before the background
/// thread takes it.
const GRACE: Duration = Duration::from_millis(2);
/// Long enough that a host which is only short of a core is not taken for one that has stopped asking.
const ERRATIC_GRACE: Duration = Duration::from_millis(250);

/// How many times less likely a sleep is to end than other work is to run.
const SLEEP_RELUCTANCE: u32 = 16;

#[derive(Default)]
pub struct Schedule {
    random: Rng,
    /// Apart from the rest, so that a launch's threads take the same turns however the streams have run.
    launches: Rng,
    temperament: Option<Temperament>,
}

#[derive(Clone, Copy)]
struct Temperament {
    /// The chance that one more operation runs when work is queued.
    eagerness: f32,
    /// The chance that a query gives up instead of running one more.
    hesitancy: f32,
}

/// How likely a stream is to go next, against others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pace(u32);

impl Pace {
    pub fn asleep(self) -> Self {
        Self(self.0 / SLEEP_RELUCTANCE)
    }
}

impl Schedule {
    pub fn new(seed: u64, is_erratic: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let temperament = is_erratic.then(|| Temperament {
            eagerness: [0.02, 0.02, 0.4, 0.9][random.usize(..4)],
            hesitancy: [0.0, 0.1, 0.5, 0.8][random.usize(..4)],
        });
        Self { random, launches: Rng::with_seed(!seed), temperament }
    }

    /// The seed for the order of one launch's threads.
    pub fn seed_launch(&mut self) -> u64 {
        self.launches.u64(..)
    }

    pub fn is_erratic(&self) -> bool {
        self.temperament.is_some()
    }

    pub fn grace(&self) -> Duration {
        if self.is_erratic() { ERRATIC_GRACE } else { GRACE }
    }

    pub fn pace_of_new_stream(&mut self) -> Pace {
        Pace(SLEEP_RELUCTANCE << if self.is_erratic() { self.random.u32(..8) } else { 0 })
    }

    pub fn runs_unasked(&mut self) -> bool {
        self.temperament.is_some_and(|temperament| self.random.f32() < temperament.eagerness)
    }

    pub fn gives_up(&mut self) -> bool {
        self.temperament.is_some_and(|temperament| self.random.f32() < temperament.hesitancy)
    }

    /// The place of one of `ready`. With none, nothing is drawn: how often a host polls in vain must not matter.
    pub fn pick<T>(&mut self, ready: &[(T, Pace)]) -> Option<usize> {
        if !self.is_erratic() {
            // Their paces are all the same.
            return (!ready.is_empty()).then(|| self.random.usize(..ready.len()));
        }
        let total: u64 = ready.iter().map(|(_, pace)| u64::from(pace.0)).sum();
        let mut ticket = self.random.u64(..=total.checked_sub(1)?);
        ready.iter().position(|(_, pace)| ticket.checked_sub(pace.0.into()).map(|rest| ticket = rest).is_none())
    }
}
