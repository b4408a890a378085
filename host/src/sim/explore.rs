//! Running one test under many schedules.

use std::error::Error;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::options::SimulationOptions;
use super::simulation::Simulation;
use crate::error::panic_message;

/// The seed under which [`Simulation::explore`] saw its test fail.
///
/// ```
/// use tidegate::{Simulation, SimulationOptions};
///
/// // Wrong: nothing says that the work has finished by the time of the query.
/// let test = |simulation: &Simulation| {
///     let stream = simulation.devices()[0].stream()?;
///     let _zeros = stream.alloc_zeroed::<u8>(1)?;
///     assert!(stream.query()?);
///     Ok(())
/// };
/// let failed = Simulation::explore(SimulationOptions::new(), 0..100, test).unwrap_err();
/// assert!(Simulation::explore(SimulationOptions::new(), [failed.seed()], test).is_err());
/// ```
pub struct FailedSeed {
    seed: u64,
    cause: Cause,
}

enum Cause {
    Error(Box<dyn Error + Send + Sync>),
    Panic(String),
}

impl Simulation {
    /// Runs `test` on a new simulation for each seed, until it returns an error of any type or panics.
    /// The seed in `options` is not used. To replay a failure, explore its seed alone.
    ///
    /// These simulations take every liberty that a GPU may. Work runs as soon as it is queued or as late
    /// as it can, some streams lag far behind others, and a query can find work unfinished that nothing
    /// holds up. A sleep takes only simulated time, so that it is quick and replays; a
    /// [`Stall`](crate::Stall) holds as ever.
    ///
    /// The seed fixes the device's choices and not the operating system's. A test on one thread replays
    /// exactly, up to where it drops something that is freed in the background: a stream with unfinished work, a
    /// module, or memory that is not kept in a cache.
    ///
    /// ```
    /// use tidegate::{Simulation, SimulationOptions};
    ///
    /// Simulation::explore(SimulationOptions::new(), 0..100, |simulation| {
    ///     let device = &simulation.devices()[0];
    ///     let x = device.stream()?.upload(&[1, 2])?;
    ///     assert_eq!(device.stream()?.download(&x)?, [1, 2]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tidegate::FailedSeed>(())
    /// ```
    pub fn explore(
        options: SimulationOptions,
        seeds: impl IntoIterator<Item = u64>,
        mut test: impl FnMut(&Simulation) -> Result<(), Box<dyn Error + Send + Sync>>,
    ) -> Result<(), FailedSeed> {
        seeds.into_iter().try_for_each(|seed| {
            let run = || {
                let simulation = Self::new(SimulationOptions { seed, is_explored: true, ..options.clone() })?;
                test(&simulation)?;
                Ok(simulation.devices()[0].context().driver().check_frees()?)
            };
            let cause = match catch_unwind(AssertUnwindSafe(run)) {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => Cause::Error(error),
                Err(panic) => Cause::Panic(panic_message(&*panic).into()),
            };
            Err(FailedSeed { seed, cause })
        })
    }
}

impl FailedSeed {
    /// The seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The error that the test returned, or `None` if it panicked. `downcast_ref` gives its type back.
    pub fn error(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        match &self.cause {
            Cause::Error(error) => Some(&**error),
            Cause::Panic(_) => None,
        }
    }
}

impl fmt::Display for FailedSeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seed = self.seed;
        match &self.cause {
            Cause::Error(error) => writeln!(f, "under seed {seed}, the test failed: {error}"),
            Cause::Panic(message) => writeln!(f, "under seed {seed}, the test panicked: {message}"),
        }?;
        write!(f, "to replay it, explore the seeds `[{seed}]`")
    }
}

/// The same as `Display`, because this is what `unwrap` and a failed test print.
impl fmt::Debug for FailedSeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for FailedSeed {}
