//! The simulated device's modules, launches and copies, and the simulated time that they take.

use std::time::Duration;

use tidegate_device::__private::MAX_SHARED_BYTES;

use super::Simulated;
use super::agenda::SimStreamId;
use super::checker::Actor;
use super::kernel::KernelRun;
use super::machine::{Job, Operation, State, Work};
use super::memory::Object;
use super::space::host_address;
use crate::driver;
use crate::driver::{
    Access, Code, DriverCall, Extent, Function, Hold, Launch, LaunchConfig, Location, Origin, RawModule, SimLaunch,
    SimOperand, WorkCalls, ptx,
};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;

// Round figures for a data-centre card.
const OVERHEAD: Duration = Duration::from_micros(2);
const DEVICE_BYTES_PER_NANO: usize = 3000;
const LINK_BYTES_PER_NANO: usize = 50;
const MAX_BLOCK_THREADS: u32 = 1024;

/// Work as a stream is given it, and as a graph keeps it.
#[derive(Clone)]
pub enum Request {
    Launch { name: String, config: LaunchConfig, overlaps: bool, launch: SimLaunch },
    Copy { from: Location, to: Location, bytes: usize },
    Words(Vec<(DeviceAddress, u32)>),
}

impl Request {
    pub fn of(work: driver::Work<'_>) -> Result<Self> {
        let launch = match work {
            driver::Work::Copy { from, to, bytes } => return Ok(Self::Copy { from, to, bytes }),
            driver::Work::Launch(launch) => launch,
        };
        let (name, config, overlaps) = (launch.function.name.clone(), launch.config, launch.overlaps);
        let Some(mut launch) = (launch.simulated)(host_address) else {
            return Err(Error::NoSimulatedBody { kernel: name });
        };
        if launch.outline.code != Code::Body && config.grid().into_iter().try_fold(1u32, u32::checked_mul).is_none() {
            let reason = "the simulated device would take hours over 2³² blocks or more";
            return Err(Error::unavailable(format!("a grid of {:?}", config.grid()), reason));
        }
        launch.operands.retain(|operand| operand.extent.bytes > 0);
        Ok(Self::Launch { name, config, overlaps, launch })
    }
}

impl Simulated {
    fn submit(&self, kind: DriverCall, origin: Origin, request: Request) -> Result<()> {
        let mut state = self.enter(kind)?;
        let id = self.stream_id(&state, origin.raw, kind)?;
        if state.graphs.is_capturing(id) {
            state.graphs.capture(id, origin, request);
            return Ok(());
        }
        self.queue_work(&mut state, id, origin, request).map(|()| state.run_unasked())
    }

    /// Checks work, and queues it if it is sound.
    pub(super) fn queue_work(
        &self,
        state: &mut State,
        id: SimStreamId,
        origin: Origin,
        request: Request,
    ) -> Result<()> {
        let (accesses, hold, nanos, job);
        // Launches still run one at a time.
        let overhead =
            if matches!(request, Request::Launch { overlaps: true, .. }) { Duration::ZERO } else { OVERHEAD };
        match request {
            Request::Launch {
                name,
                config,
                overlaps: _,
                launch: SimLaunch { hold: held, operands, outline, code },
            } => {
                let operands: Vec<_> = operands.into_iter().flat_map(with_members).collect();
                accesses = operands.iter().map(|operand| (operand.extent, operand.access)).collect::<Vec<_>>();
                let buffers = self.checker().work(id, Actor::Kernel(name.clone(), origin), &accesses)?;
                let bytes: usize = operands.iter().map(|operand| operand.extent.bytes).sum();
                let (operands, options) = (operands.into_iter().zip(buffers).collect(), self.machine.options.clone());
                let seed = state.schedule.seed_launch();
                (hold, nanos) = (held, bytes / DEVICE_BYTES_PER_NANO);
                job = Job::Kernel(KernelRun { name, config, outline, operands, code, seed, options });
            }
            Request::Words(words) => {
                accesses = words.iter().map(|&(start, _)| (Extent { start, bytes: 4 }, Access::Write)).collect();
                self.checker().work(id, Actor::Copy(origin), &accesses)?;
                (hold, nanos, job) = (Hold::None, 0, Job::Words(words));
            }
            Request::Copy { from, to, bytes } => {
                let [source, target] = [from, to].map(|end| Extent { start: end.address, bytes });
                accesses = vec![(source, Access::Read), (target, Access::Write)];
                let buffers = self.checker().work(id, Actor::Copy(origin), &accesses)?;
                let contents: Vec<_> = buffers.into_iter().filter_map(|buffer| buffer?.contents).collect();
                let within_device = from.place == to.place && !from.place.on_host;
                let is_relayed = !from.place.on_host && !to.place.on_host && !self.machine.options.peer_access;
                nanos = match within_device {
                    true => 2 * bytes / DEVICE_BYTES_PER_NANO,
                    false => (1 + usize::from(is_relayed)) * bytes / LINK_BYTES_PER_NANO,
                };
                (hold, job) = (Hold::None, Job::Copy { source, target, contents: contents.try_into().ok() });
            }
        }
        let cost = overhead + Duration::from_nanos(nanos as u64);
        self.machine.enqueue(state, id, Operation::Work(Box::new(Work { origin, hold, accesses, cost, job })));
        Ok(())
    }
}

/// An operand, and if it is the table of a set, that set's pages.
fn with_members(operand: SimOperand) -> Vec<SimOperand> {
    let Some(members) = operand.members.clone() else { return vec![operand] };
    let pages = members.extents().into_iter().map(|extent| SimOperand { extent, ..operand.clone() });
    pages.chain([SimOperand { access: Access::Read, ..operand.clone() }]).collect()
}

impl WorkCalls for Simulated {
    /// Nothing is compiled. The text of PTX is kept only for what it says of its kernels.
    fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        let mut state = self.enter(DriverCall::Load)?;
        self.charge(&mut state, Object::Module, DriverCall::Load)?;
        let module = RawModule(state.next_handle());
        let ptx = str::from_utf8(image).ok().filter(|text| text.contains(".entry"));
        state.modules.insert(module, ptx.map(String::from));
        Ok(module)
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        let mut state = self.enter(DriverCall::Other)?;
        state.modules.remove(&module).ok_or_else(|| self.invalid(DriverCall::Other))?;
        self.refund(&mut state, Object::Module);
        Ok(())
    }

    unsafe fn load_function(&self, module: RawModule, name: &str, _: Option<usize>) -> Result<Option<Function>> {
        let state = self.enter(DriverCall::Load)?;
        let text = state.modules.get(&module).ok_or_else(|| self.invalid(DriverCall::Load))?;
        let entry = text.as_deref().map(|text| ptx::entries(text).find(|entry| entry.name() == name));
        if matches!(entry, Some(None)) {
            return Ok(None);
        }
        let entry = entry.flatten().filter(|_| self.machine.options.strict);
        Ok(Some(Function {
            raw: Default::default(),
            name: name.into(),
            parameter_sizes: entry.and_then(ptx::Entry::parameter_sizes),
            max_block_threads: entry.and_then(ptx::Entry::max_block_threads).unwrap_or(MAX_BLOCK_THREADS),
            max_shared_memory: MAX_SHARED_BYTES.saturating_sub(entry.map_or(0, ptx::Entry::shared_bytes)),
            can_overlap: true,
        }))
    }

    unsafe fn launch(&self, origin: Origin, launch: &Launch<'_>) -> Result<()> {
        self.submit(DriverCall::Launch, origin, Request::of(driver::Work::Launch(launch))?)
    }

    unsafe fn copy(&self, origin: Origin, from: Location, to: Location, bytes: usize) -> Result<()> {
        self.submit(DriverCall::Copy, origin, Request::Copy { from, to, bytes })
    }

    unsafe fn write_words(&self, origin: Origin, words: &[(DeviceAddress, u32)]) -> Result<()> {
        self.submit(DriverCall::Copy, origin, Request::Words(words.into()))
    }
}
