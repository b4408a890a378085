//! The simulated device's modules, launches and copies, and the simulated time that they take.

use std::time::Duration;

use super::Simulated;
use super::checker::Actor;
use super::machine::Operation;
use super::space::host_address;
use crate::driver::{
    Access, DriverCall, Extent, Function, Hold, Launch, Location, Origin, RawModule, SimWork, WorkCalls,
};
use crate::error::{Error, Result};
use crate::size::KIB;

// Round figures for a data-centre card.
const OVERHEAD: Duration = Duration::from_micros(2);
const DEVICE_BYTES_PER_NANO: usize = 3000;
const LINK_BYTES_PER_NANO: usize = 50;
const MAX_BLOCK_THREADS: u32 = 1024;
const MAX_SHARED_MEMORY: usize = 227 * KIB;

impl Simulated {
    fn queue_work(&self, kind: DriverCall, actor: Actor, origin: Origin, work: SimWork, nanos: usize) -> Result<()> {
        let mut state = self.enter(kind)?;
        let id = self.stream_id(&state, origin.raw, kind)?;
        self.checker().work(id, actor, &work.accesses)?;
        let cost = OVERHEAD + Duration::from_nanos(nanos as u64);
        self.machine.enqueue(&mut state, id, Operation::Work { work, origin, cost });
        state.run_unasked();
        Ok(())
    }
}

impl WorkCalls for Simulated {
    /// Nothing is compiled. The text of PTX is kept only to tell which kernels it has.
    fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        let mut state = self.enter(DriverCall::Load)?;
        let module = RawModule(state.next_handle());
        let ptx = str::from_utf8(image).ok().filter(|text| text.contains(".entry"));
        state.modules.insert(module, ptx.map(String::from));
        Ok(module)
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        self.enter(DriverCall::Other)?.modules.remove(&module).map(drop).ok_or_else(|| self.invalid(DriverCall::Other))
    }

    unsafe fn load_function(&self, module: RawModule, name: &str) -> Result<Option<Function>> {
        let state = self.enter(DriverCall::Load)?;
        let ptx = state.modules.get(&module).ok_or_else(|| self.invalid(DriverCall::Load))?;
        Ok(ptx.as_ref().is_none_or(|ptx| entry_names(ptx).any(|entry| entry == name)).then(|| Function {
            raw: 0,
            name: name.into(),
            parameter_sizes: None,
            max_block_threads: MAX_BLOCK_THREADS,
            max_shared_memory: MAX_SHARED_MEMORY,
        }))
    }

    fn builtin_image(&self) -> &'static [u8] {
        &[]
    }

    unsafe fn launch(&self, origin: Origin, launch: &Launch<'_>) -> Result<()> {
        let work = (launch.model)().ok_or_else(|| Error::NoSimulatedBody { kernel: launch.function.name.clone() })?;
        let bytes: usize = work.accesses.iter().map(|(range, _)| range.bytes).sum();
        let actor = Actor::Kernel(launch.function.name.clone(), origin);
        self.queue_work(DriverCall::Launch, actor, origin, work, bytes / DEVICE_BYTES_PER_NANO)
    }

    unsafe fn copy(&self, origin: Origin, from: Location, to: Location, bytes: usize) -> Result<()> {
        let (source, target) = (host_address(from.address), host_address(to.address));
        let work = SimWork {
            hold: Hold::None,
            accesses: vec![
                (Extent { start: from.address, bytes }, Access::Read),
                (Extent { start: to.address, bytes }, Access::Write),
            ],
            // SAFETY: the executor runs a body only when its accesses are mapped.
            body: Box::new(move || unsafe { source.as_ptr::<u8>().copy_to(target.as_ptr(), bytes) }),
        };
        let within_device = from.place == to.place && !from.place.on_host;
        let nanos = if within_device { 2 * bytes / DEVICE_BYTES_PER_NANO } else { bytes / LINK_BYTES_PER_NANO };
        self.queue_work(DriverCall::Copy, Actor::Copy(origin), origin, work, nanos)
    }
}

fn entry_names(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.split(".entry")
        .skip(1)
        .filter_map(|rest| rest.trim_start().split(|c: char| c == '(' || c.is_whitespace()).next())
}
