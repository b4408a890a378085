//! The simulated device's modules, launches and copies, and the simulated time that they take.

use std::time::Duration;

use tidegate_device::__private::MAX_SHARED_BYTES;

use super::Simulated;
use super::checker::{Actor, Buffer};
use super::kernel::KernelRun;
use super::machine::{Job, Operation, State, Work};
use super::memory::Object;
use super::space::host_address;
use crate::driver::{
    Access, Code, DriverCall, Extent, Function, Hold, Launch, Location, Origin, RawModule, SimLaunch, WorkCalls, ptx,
};
use crate::error::{Error, Result};

// Round figures for a data-centre card.
const OVERHEAD: Duration = Duration::from_micros(2);
const DEVICE_BYTES_PER_NANO: usize = 3000;
const LINK_BYTES_PER_NANO: usize = 50;
const MAX_BLOCK_THREADS: u32 = 1024;

/// Work that is about to be checked and queued.
struct Request {
    actor: Actor,
    origin: Origin,
    hold: Hold,
    accesses: Vec<(Extent, Access)>,
    nanos: usize,
}

impl Simulated {
    /// `job` is given the buffer of each access.
    fn queue_work(
        &self,
        kind: DriverCall,
        Request { actor, origin, hold, accesses, nanos }: Request,
        job: impl FnOnce(&mut State, Vec<Option<Buffer>>) -> Job,
    ) -> Result<()> {
        let mut state = self.enter(kind)?;
        let id = self.stream_id(&state, origin.raw, kind)?;
        let buffers = self.checker().work(id, actor, &accesses)?;
        let (job, cost) = (job(&mut state, buffers), OVERHEAD + Duration::from_nanos(nanos as u64));
        self.machine.enqueue(&mut state, id, Operation::Work(Box::new(Work { origin, hold, accesses, cost, job })));
        state.run_unasked();
        Ok(())
    }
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

    unsafe fn load_function(&self, module: RawModule, name: &str) -> Result<Option<Function>> {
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
        }))
    }

    unsafe fn launch(&self, origin: Origin, launch: &Launch<'_>) -> Result<()> {
        let (name, config) = (launch.function.name.clone(), launch.config);
        let Some(SimLaunch { hold, mut operands, outline, code }) = (launch.simulated)(host_address) else {
            return Err(Error::NoSimulatedBody { kernel: name });
        };
        if outline.code != Code::Body && config.grid().into_iter().try_fold(1u32, u32::checked_mul).is_none() {
            let reason = "the simulated device would take hours over 2³² blocks or more";
            return Err(Error::unavailable(format!("a grid of {:?}", config.grid()), reason));
        }
        operands.retain(|operand| operand.extent.bytes > 0);
        let request = Request {
            actor: Actor::Kernel(name.clone(), origin),
            origin,
            hold,
            accesses: operands.iter().map(|operand| (operand.extent, operand.access)).collect(),
            nanos: operands.iter().map(|operand| operand.extent.bytes).sum::<usize>() / DEVICE_BYTES_PER_NANO,
        };
        self.queue_work(DriverCall::Launch, request, |state, buffers| {
            let (operands, options) = (operands.into_iter().zip(buffers).collect(), self.machine.options.clone());
            Job::Kernel(KernelRun {
                name,
                config,
                outline,
                operands,
                code,
                seed: state.schedule.seed_launch(),
                options,
            })
        })
    }

    unsafe fn copy(&self, origin: Origin, from: Location, to: Location, bytes: usize) -> Result<()> {
        let [source, target] = [from, to].map(|end| Extent { start: end.address, bytes });
        let within_device = from.place == to.place && !from.place.on_host;
        let request = Request {
            actor: Actor::Copy(origin),
            origin,
            hold: Hold::None,
            accesses: vec![(source, Access::Read), (target, Access::Write)],
            nanos: if within_device { 2 * bytes / DEVICE_BYTES_PER_NANO } else { bytes / LINK_BYTES_PER_NANO },
        };
        self.queue_work(DriverCall::Copy, request, |_, buffers| {
            let contents: Vec<_> = buffers.into_iter().filter_map(|buffer| buffer?.contents).collect();
            Job::Copy { source, target, contents: contents.try_into().ok() }
        })
    }
}
