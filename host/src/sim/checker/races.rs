//! Checks each use and free of memory against those before it.

use std::panic::Location;
use std::sync::Arc;

use super::aliases::Aliases;
use super::buffers::{Buffer, Buffers};
use super::history::{Actor, History, Use};
use super::order::{Order, SimStreamId};
use crate::driver::watch::{Watcher, register};
use crate::driver::{Access, Extent, Process};
use crate::error::{Error, RaceKind, RaceReport, Result};
use crate::id::{DeviceAddress, SimulationId};
use crate::primitives::{Mutex, MutexGuard};
use crate::sim::options::SimulationOptions;

pub struct Checker {
    is_on: bool,
    is_strict: bool,
    process: Process,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    order: Order,
    /// By the addresses that pages were created at.
    history: History,
    aliases: Aliases,
    buffers: Buffers,
    /// The first fault found where no caller could be told: in a drop, or in the background.
    unreported: Option<Error>,
}

impl Checker {
    pub fn new(simulation: SimulationId, options: &SimulationOptions) -> Arc<Self> {
        let (is_on, is_strict) = (options.race_checker || options.strict, options.strict);
        let checker = Arc::new(Self { is_on, is_strict, process: Process::current(), state: Mutex::default() });
        register(simulation, Arc::<Self>::downgrade(&checker));
        checker
    }

    /// None if the checker is off, or in a forked child, where a thread that is gone may have the lock.
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (self.is_on && self.process.is_current()).then(|| self.state.lock())
    }

    /// Passes on a call that orders work and touches no memory.
    pub fn order<R: Default>(&self, note: impl FnOnce(&mut Order) -> R) -> R {
        self.state().map(|mut state| note(&mut state.order)).unwrap_or_default()
    }

    /// Checks work that is about to be queued on `stream`, and if it is sound, notes it. Returns the buffer of each
    /// access, none of which may be empty.
    pub fn work(
        &self,
        stream: SimStreamId,
        actor: Actor,
        accesses: &[(Extent, Access)],
    ) -> Result<Vec<Option<Buffer>>> {
        let Some(mut state) = self.state() else { return Ok(vec![None; accesses.len()]) };
        state.unreported.take().map_or(Ok(()), Err)?;
        let check = |&(extent, access)| state.check_use(Some(stream), &actor, extent, access).cloned().map(Some);
        let buffers: Vec<_> = accesses.iter().map(check).collect::<Result<_>>()?;

        let State { order, history, aliases, .. } = &mut *state;
        let (step, actor) = (order.next_step(stream), Arc::new(actor));
        for (&(extent, access), buffer) in accesses.iter().zip(&buffers) {
            let buffer = buffer.as_ref().map(|buffer| buffer.id);
            for (_, origin) in aliases.resolve(extent) {
                history.add(origin, Use { step, access, actor: actor.clone(), buffer }, order);
            }
        }
        Ok(buffers)
    }

    /// For memory that work which the simulation never sees may write.
    pub fn assume_written(&self, extent: Extent) {
        if let Some(state) = self.state().filter(|_| extent.bytes > 0)
            && let Ok(Buffer { contents: Some(contents), .. }) = state.buffers.holding(extent)
        {
            contents.write(extent, []);
        }
    }

    /// For a sleep's or a wake's work, which spans buffers.
    pub fn treat_as_one_buffer(&self, extent: Extent, is_on: bool) {
        if let Some(mut state) = self.state() {
            state.buffers.treat_as_one(extent, is_on);
        }
    }

    /// Memory from a pool exists only from this point of `stream` on, so all its uses must follow.
    pub fn allocate_in_order(&self, stream: SimStreamId, extent: Extent) {
        let Some(mut state) = self.state() else { return };
        let State { order, history, .. } = &mut *state;
        let (step, actor) = (order.next_step(stream), Arc::new(Actor::PoolAllocation));
        history.add(extent, Use { step, access: Access::Write, actor, buffer: None }, order);
    }

    /// Counts each use of `alias` as one of `page`.
    pub fn add_alias(&self, page: Extent, alias: DeviceAddress) {
        self.state().iter_mut().for_each(|state| state.aliases.add(page, alias));
    }

    pub fn forget_aliases(&self, range: Extent) {
        self.state().iter_mut().for_each(|state| state.aliases.forget(range));
    }

    /// Checks pages that are about to be unmapped.
    pub fn unmap(&self, pages: Extent) -> Result<()> {
        self.state().map_or(Ok(()), |state| state.check_release(None, &Actor::Unmap, pages))
    }

    /// Checks a free, by the host or in the order of `stream`. It comes from a drop, which has nobody to
    /// tell, so a report is kept for the next launch, copy or `take_unreported`.
    pub fn free(&self, stream: Option<SimStreamId>, extent: Extent) {
        let Some(mut state) = self.state() else { return };
        if let Err(report) = state.check_release(stream, &Actor::Free, extent) {
            state.unreported.get_or_insert(report);
        }
        state.history.forget(extent);
    }

    /// Fails, once, if a free was at fault.
    pub fn take_unreported(&self) -> Result<()> {
        self.state().and_then(|mut state| state.unreported.take()).map_or(Ok(()), Err)
    }
}

impl Watcher for Checker {
    fn add_buffer(&self, extent: Extent) {
        if let Some(mut state) = self.state() {
            state.buffers.add(extent, self.is_strict);
        }
    }

    fn resize_buffer(&self, extent: Extent) {
        self.state().iter_mut().for_each(|state| state.buffers.resize(extent));
    }

    fn remove_buffer(&self, start: DeviceAddress) {
        if let Some(mut state) = self.state() {
            state.buffers.remove(start);
        }
    }

    /// The access needs no note, because whatever is queued later comes after it.
    fn check_host_access(&self, extent: Extent, access: Access, caller: &'static Location<'static>) -> Result<()> {
        let Some(state) = self.state().filter(|_| extent.bytes > 0) else { return Ok(()) };
        let Some(contents) = &state.check_use(None, &Actor::Host(caller), extent, access)?.contents else {
            return Ok(());
        };
        if access == Access::Write {
            contents.write(extent, []);
        }
        let download = contents.unwritten_download(extent);
        download.map_or(Ok(()), |(copy, bytes)| Err(race(RaceKind::Unwritten, bytes, None, &Actor::Copy(copy), access)))
    }
}

impl State {
    /// Checks an access by `stream`, or with none by the host, and returns the buffer that it is to.
    fn check_use(&self, stream: Option<SimStreamId>, by: &Actor, extent: Extent, access: Access) -> Result<&Buffer> {
        let buffer = self.buffers.holding(extent).map_err(|(kind, bytes)| race(kind, bytes, None, by, access))?;
        let Some((bytes, earlier)) = self.conflict(stream, extent, access) else { return Ok(buffer) };
        let is_reused = earlier.buffer.is_some_and(|earlier| earlier != buffer.id);
        let kind = if is_reused { RaceKind::ReusedWhileInUse } else { RaceKind::MissingWait };
        Err(race(kind, bytes, Some(earlier), by, access))
    }

    fn check_release(&self, stream: Option<SimStreamId>, by: &Actor, extent: Extent) -> Result<()> {
        self.conflict(stream, extent, Access::Write).map_or(Ok(()), |(bytes, earlier)| {
            Err(race(RaceKind::FreedWhileInUse, bytes, Some(earlier), by, Access::Write))
        })
    }

    fn conflict(&self, stream: Option<SimStreamId>, extent: Extent, access: Access) -> Option<(Extent, &Use)> {
        let conflicts = |earlier: &Use| {
            (access == Access::Write || earlier.access == Access::Write) && !self.order.precedes(earlier.step, stream)
        };
        self.aliases.resolve(extent).find_map(|(start, origin)| {
            let (bytes, earlier) = self.history.find(origin, conflicts)?;
            Some((Extent { start: start.byte_add(bytes.start.bytes_from(origin.start)), ..bytes }, earlier))
        })
    }
}

fn race(kind: RaceKind, bytes: Extent, earlier: Option<&Use>, later: &Actor, access: Access) -> Error {
    let earlier = earlier.map(|earlier| earlier.actor.describe(earlier.access));
    let report = RaceReport { kind, bytes: bytes.start..bytes.end(), earlier, later: later.describe(access) };
    Error::Race { report: Box::new(report) }
}
