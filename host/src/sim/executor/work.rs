//! Launches and copies: what each touches, the simulated time that it takes, and doing it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::driver::{self, Access, Extent, Hold, Location, Origin};
use crate::error::{KernelReport, panic_message};
use crate::id::DeviceAddress;
use crate::sim::address_space::{AddressSpace, host_address, is_pinned};
use crate::sim::checker::Buffer;
use crate::sim::kernel::{KernelLaunch, Runner};
use crate::sim::options::SimulationOptions;

// Round figures for a data-centre card.
const OVERHEAD: Duration = Duration::from_micros(2);
const DEVICE_BYTES_PER_NANO: usize = 3000;
const LINK_BYTES_PER_NANO: usize = 50;

/// Work as a stream is given it, and as a graph keeps it.
#[derive(Clone)]
pub enum Request {
    Launch(KernelLaunch),
    Copy { from: Location, to: Location, bytes: usize },
    Words(Vec<(DeviceAddress, u32)>),
}

/// A request that has been checked and queued.
pub struct Work {
    pub origin: Origin,
    pub request: Request,
    /// The request's accesses, and the buffer of each if that is known.
    pub accesses: Vec<(Extent, Access)>,
    pub buffers: Vec<Option<Buffer>>,
    /// For the order of a launch's threads.
    pub seed: u64,
}

pub struct Fault {
    pub cause: String,
    pub report: Option<Box<KernelReport>>,
}

impl Request {
    pub fn of(work: driver::Work<'_>) -> crate::Result<Self> {
        match work {
            driver::Work::Copy { from, to, bytes } => Ok(Self::Copy { from, to, bytes }),
            driver::Work::Launch(launch) => KernelLaunch::of(launch).map(Self::Launch),
        }
    }

    pub fn accesses(&self) -> Vec<(Extent, Access)> {
        let extent = |start, bytes| Extent { start, bytes };
        match *self {
            Self::Launch(ref launch) => launch.simulated.operands.iter().map(|it| (it.extent, it.access)).collect(),
            Self::Copy { from, to, bytes } => {
                vec![(extent(from.address, bytes), Access::Read), (extent(to.address, bytes), Access::Write)]
            }
            Self::Words(ref words) => words.iter().map(|&(start, _)| (extent(start, 4), Access::Write)).collect(),
        }
    }
}

impl Work {
    pub fn hold(&self) -> Hold {
        if let Request::Launch(launch) = &self.request { launch.simulated.hold } else { Hold::None }
    }

    /// The simulated time that it takes, after its hold.
    pub fn cost(&self, options: &SimulationOptions) -> Duration {
        let touched: usize = self.accesses.iter().map(|(extent, _)| extent.bytes).sum();
        let (overhead, nanos) = match self.request {
            // Launches still run one at a time.
            Request::Launch(KernelLaunch { overlaps: true, .. }) => (Duration::ZERO, touched / DEVICE_BYTES_PER_NANO),
            Request::Copy { from, to, bytes } if from.place != to.place || from.place.on_host => {
                let is_relayed = !from.place.on_host && !to.place.on_host && !options.peer_access;
                (OVERHEAD, (1 + usize::from(is_relayed)) * bytes / LINK_BYTES_PER_NANO)
            }
            Request::Launch(_) | Request::Copy { .. } => (OVERHEAD, touched / DEVICE_BYTES_PER_NANO),
            Request::Words(_) => (OVERHEAD, 0),
        };
        overhead + Duration::from_nanos(nanos as u64)
    }

    /// The caller has the machine's lock, so no other work runs meanwhile.
    pub fn run(&self, device: usize, space: &AddressSpace, options: &SimulationOptions) -> Result<(), Fault> {
        let Origin { stream, caller, .. } = self.origin;
        // The driver itself takes a copy between devices through the host.
        let is_relayed = match self.request {
            Request::Copy { from, to, .. } => !is_pinned(from.address) && !is_pinned(to.address),
            _ => false,
        };
        for &(range, access) in &self.accesses {
            space.check_access(Some(device).filter(|_| !is_relayed), range, access).map_err(|problem| {
                let (start, end) = (range.start, range.end());
                let cause = format!("the work queued on {stream} at {caller} touched {start}..{end}, which {problem}");
                Fault { cause, report: None }
            })?;
            space.touch(range);
        }
        match &self.request {
            &Request::Copy { from, to, bytes } => {
                let [source, target] = [from, to].map(|end| host_address(end.address).as_ptr::<u8>());
                // SAFETY: both ends are mapped, and tracking keeps the host off them.
                unsafe { source.copy_to(target, bytes) };
                if let [Some(Buffer { contents: Some(theirs), .. }), Some(Buffer { contents: Some(ours), .. })] =
                    &self.buffers[..]
                {
                    ours.copy(self.accesses[1].0, (theirs, self.accesses[0].0), self.origin);
                }
            }
            Request::Words(words) => {
                for &(address, value) in words {
                    // SAFETY: likewise, and it is aligned.
                    unsafe { host_address(address).as_ptr::<u32>().write(value) };
                }
            }
            Request::Launch(launch) => {
                let run = || {
                    // SAFETY: likewise for its operands, and all other work waits for the machine's lock.
                    let runner = unsafe { Runner::new(launch, &self.buffers, self.seed, options, space) };
                    if options.strict { runner.run_strictly() } else { runner.run_once() }
                };
                let (problem, report) = match catch_unwind(AssertUnwindSafe(run)) {
                    Ok(Ok(())) => return Ok(()),
                    Ok(Err(report)) => (format!("has a bug\n{report}"), Some(report)),
                    Err(panic) => (format!("panicked: {}", panic_message(&*panic)), None),
                };
                return Err(Fault { cause: format!("the kernel launched on {stream} at {caller} {problem}"), report });
            }
        }
        Ok(())
    }
}
