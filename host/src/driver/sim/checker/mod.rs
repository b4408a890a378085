//! The race checker. It judges a program by the order that it asked for, never by the order in which
//! the executor ran it, so a lucky run is reported like an unlucky one.
//!
//! It is told of operations, byte ranges and events as they cross the driver seam, and shares no logic
//! with the tracking above. Work that it objects to is not queued.
//!
//! Lock order: the machine's, then the checker's. No kernel's body runs under the checker's.

mod buffers;
mod history;
mod order;
mod watch;

use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;
pub use watch::Watch;

use self::buffers::{BufferId, Buffers};
use self::history::{History, Use};
use self::order::Order;
use super::machine::SimStreamId;
use crate::driver::{Access, Extent, Origin, Process};
use crate::error::{Error, Result};
use crate::id::SimulationId;
use crate::primitives::{Mutex, MutexGuard};
use crate::race::{MemoryAccess, RaceKind, RaceReport};

/// Whatever touches memory.
pub enum Actor {
    Kernel(String, Origin),
    Copy(Origin),
    Host(&'static Location<'static>),
    PoolAllocation,
    Free,
    Unmap,
}

pub struct Checker {
    is_on: bool,
    process: Process,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    order: Order,
    history: History,
    buffers: Buffers,
    /// The first fault found where no caller could be told: in a drop, or in the background.
    untold: Option<Error>,
}

impl Checker {
    pub fn new(simulation: SimulationId, is_on: bool) -> Arc<Self> {
        let checker = Arc::new(Self { is_on, process: Process::current(), state: Mutex::default() });
        watch::publish(simulation, &checker);
        checker
    }

    /// None if the checker is off, or in a forked child, where a thread that is gone may have the lock.
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (self.is_on && self.process.is_current()).then(|| self.state.lock())
    }

    /// Passes on a call that orders work and touches no memory.
    pub fn order(&self, note: impl FnOnce(&mut Order)) {
        if let Some(mut state) = self.state() {
            note(&mut state.order);
        }
    }

    /// Checks work that is about to be queued on `stream`, and if it is sound, notes it.
    pub fn work(&self, stream: SimStreamId, actor: Actor, accesses: &[(Extent, Access)]) -> Result<()> {
        let Some(mut state) = self.state() else { return Ok(()) };
        state.untold.take().map_or(Ok(()), Err)?;
        let checked = accesses.iter().filter(|(extent, _)| extent.bytes > 0).map(|&(extent, access)| {
            state.check_use(Some(stream), &actor, extent, access).map(|buffer| (extent, access, buffer))
        });
        let checked: SmallVec<[_; 4]> = checked.collect::<Result<_>>()?;

        let State { order, history, .. } = &mut *state;
        let (step, actor) = (order.next_step(stream), Arc::new(actor));
        for (extent, access, buffer) in checked {
            history.add(extent, Use { step, access, actor: actor.clone(), buffer: Some(buffer) }, order);
        }
        Ok(())
    }

    /// The access needs no note, because whatever is queued later comes after it.
    fn host_access(&self, extent: Extent, access: Access, caller: &'static Location<'static>) -> Result<()> {
        let Some(state) = self.state().filter(|_| extent.bytes > 0) else { return Ok(()) };
        state.check_use(None, &Actor::Host(caller), extent, access).map(drop)
    }

    /// Memory from a pool exists only from this point of `stream` on, so all its uses must follow.
    pub fn allocate_in_order(&self, stream: SimStreamId, extent: Extent) {
        let Some(mut state) = self.state() else { return };
        let State { order, history, .. } = &mut *state;
        let (step, actor) = (order.next_step(stream), Arc::new(Actor::PoolAllocation));
        history.add(extent, Use { step, access: Access::Write, actor, buffer: None }, order);
    }

    /// Checks a page that is about to be unmapped.
    pub fn unmap(&self, page: Extent) -> Result<()> {
        self.state().map_or(Ok(()), |state| state.check_release(None, &Actor::Unmap, page))
    }

    /// Checks a free, by the host or in the order of `stream`. It comes from a drop, which has nobody to
    /// tell, so a report is kept for the next launch, copy or [`untold`](Self::untold).
    pub fn free(&self, stream: Option<SimStreamId>, extent: Extent) {
        let Some(mut state) = self.state() else { return };
        if let Err(report) = state.check_release(stream, &Actor::Free, extent) {
            state.untold.get_or_insert(report);
        }
        state.history.forget(extent);
    }

    /// Fails, once, if a free was at fault.
    pub fn untold(&self) -> Result<()> {
        self.state().and_then(|mut state| state.untold.take()).map_or(Ok(()), Err)
    }
}

impl State {
    /// Checks an access by `stream`, or with none by the host, and returns the buffer that it is to.
    fn check_use(&self, stream: Option<SimStreamId>, by: &Actor, extent: Extent, access: Access) -> Result<BufferId> {
        let buffer = self.buffers.holding(extent).map_err(|(kind, bytes)| race(kind, bytes, None, by, access))?;
        let Some((bytes, earlier)) = self.conflict(stream, extent, access) else { return Ok(buffer) };
        let is_reused = earlier.buffer.is_some_and(|earlier| earlier != buffer);
        let kind = if is_reused { RaceKind::ReusedWhileInUse } else { RaceKind::MissingWait };
        Err(race(kind, bytes, Some(earlier), by, access))
    }

    fn check_release(&self, stream: Option<SimStreamId>, by: &Actor, extent: Extent) -> Result<()> {
        self.conflict(stream, extent, Access::Write).map_or(Ok(()), |(bytes, earlier)| {
            Err(race(RaceKind::FreedWhileInUse, bytes, Some(earlier), by, Access::Write))
        })
    }

    fn conflict(&self, stream: Option<SimStreamId>, extent: Extent, access: Access) -> Option<(Extent, &Use)> {
        self.history.find(extent, |earlier| {
            (access == Access::Write || earlier.access == Access::Write) && !self.order.precedes(earlier.step, stream)
        })
    }
}

fn race(kind: RaceKind, bytes: Extent, earlier: Option<&Use>, later: &Actor, access: Access) -> Error {
    let earlier = earlier.map(|earlier| earlier.actor.describe(earlier.access));
    let report = RaceReport { kind, bytes: bytes.start..bytes.end(), earlier, later: later.describe(access) };
    Error::Race { report: Box::new(report) }
}

impl Actor {
    fn describe(&self, access: Access) -> MemoryAccess {
        let (operation, stream, caller) = match self {
            Self::Kernel(name, origin) => (format!("kernel `{name}`"), Some(origin.stream), Some(origin.caller)),
            Self::Copy(origin) => ("a copy".into(), Some(origin.stream), Some(origin.caller)),
            Self::Host(caller) => ("the host".into(), None, Some(*caller)),
            Self::PoolAllocation => ("its allocation from a driver pool".into(), None, None),
            Self::Free => ("freeing it".into(), None, None),
            Self::Unmap => ("unmapping it".into(), None, None),
        };
        MemoryAccess { operation, writes: access == Access::Write, stream, caller }
    }
}
