//! Runs a launch once, with poison in the memory that it must not use.

use std::cell::{Cell, RefCell};

use tidegate_device::__private::{Argument, Finding, Launch, POISON};

use super::guards::{self, Guards};
use super::operand::{Operand, bytes};
use crate::driver::{self, Access, Code, Extent, LaunchConfig, Reach, SimLaunch, SimOperand};
use crate::error::{Error, KernelReport, KernelThread, Result, ThreadAction};
use crate::id::DeviceAddress;
use crate::sim::address_space::{AddressSpace, host_address};
use crate::sim::checker::Buffer;
use crate::sim::options::SimulationOptions;

/// For so many steps with no progress, a user's thread may well be at work while another waits for it with a timeout. A
/// built-in kernel waits for none of its own threads, so its clock speeds up at once.
const UNHURRIED_STEPS: u64 = 1 << 20;

#[derive(Clone)]
pub struct KernelLaunch {
    pub name: String,
    config: LaunchConfig,
    pub overlaps: bool,
    /// Its operands all have bytes.
    pub simulated: SimLaunch,
}

/// Memory that holds poison when a run begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Poisoned {
    /// What is unwritten of the argument at this position.
    Argument(usize),
    Shared,
    Guards,
    /// What the shuffle with this number reads from lanes outside its mask.
    AbsentLanes(usize),
}

/// A launch whose operands are mapped, and are its own.
pub struct Runner<'a> {
    pub(super) launch: &'a KernelLaunch,
    pub(super) operands: Vec<Operand<'a>>,
    seed: u64,
    options: &'a SimulationOptions,
    pub(super) guards: Guards,
    /// With each run of bytes, its parameter's position.
    pub(super) unwritten: Vec<(Extent, usize)>,
    /// The first read of an absent lane by each line that has made one.
    pub(super) absent_lanes: RefCell<Vec<ThreadAction>>,
}

/// Finds which thread changes a byte, by looking whenever one has run.
pub struct Watchpoint {
    address: DeviceAddress,
    writer: Cell<Option<KernelThread>>,
}

impl KernelLaunch {
    pub fn of(launch: &driver::Launch<'_>) -> Result<Self> {
        let (name, config, overlaps) = (launch.function.name.clone(), launch.config, launch.overlaps);
        let Some(mut simulated) = (launch.simulated)(host_address) else {
            return Err(Error::NoSimulatedBody { kernel: name });
        };
        if simulated.sim_kernel.code != Code::Body
            && config.grid().into_iter().try_fold(1u32, u32::checked_mul).is_none()
        {
            let reason = "the simulated device would take hours over 2³² blocks or more";
            return Err(Error::unavailable(format!("a grid of {:?}", config.grid()), reason));
        }
        simulated.operands.retain(|operand| operand.extent.bytes > 0);
        Ok(Self { name, config, overlaps, simulated })
    }

    /// Before each operand that is the table of a set, puts the pages that the set has now. The table itself is only read.
    pub fn add_pages_of_sets(&mut self) {
        for mut operand in std::mem::take(&mut self.simulated.operands) {
            if let Some(members) = operand.members.take() {
                let pages = members.extents().into_iter().map(|extent| SimOperand { extent, ..operand.clone() });
                self.simulated.operands.extend(pages);
                operand.access = Access::Read;
            }
            self.simulated.operands.push(operand);
        }
    }
}

impl<'a> Runner<'a> {
    /// `buffers` are those of the operands.
    ///
    /// # Safety
    /// The operands must be mapped in `space`, and nothing else may use them or any device memory while the result lives.
    pub unsafe fn new(
        launch: &'a KernelLaunch,
        buffers: &'a [Option<Buffer>],
        seed: u64,
        options: &'a SimulationOptions,
        space: &AddressSpace,
    ) -> Self {
        let SimLaunch { operands, sim_kernel, .. } = &launch.simulated;
        let operands = operands.iter().zip(buffers);
        let operands =
            Vec::from_iter(operands.map(|(it, buffer)| Operand::new(it, &sim_kernel.parameters, buffer.as_ref())));
        let mut unwritten = Vec::from_iter(operands.iter().flat_map(|operand| {
            let runs = operand.contents().map(|contents| contents.unwritten(operand.extent));
            runs.into_iter().flatten().map(|run| (run, operand.position))
        }));
        unwritten.sort_by_key(|(run, _)| host_address(run.start).as_ptr::<u8>());
        // SAFETY: the contract is the same.
        let guards = unsafe {
            unwritten.iter().for_each(|&(run, _)| bytes(run).fill(POISON));
            Guards::new(&operands, sim_kernel.code, options, space)
        };
        Self { launch, operands, seed, options, guards, unwritten, absent_lanes: RefCell::default() }
    }

    pub fn run_once(&self) -> Finding {
        self.attempt(|_| POISON, None)?;
        let Some(address) = self.guards.first_change() else { return Ok(()) };
        let watchpoint = Watchpoint::on(address);
        _ = self.attempt(|_| POISON, Some(&watchpoint));
        Err(watchpoint.name_writer(guards::report(&self.launch.name, &self.operands, address)))
    }

    /// Runs the code, with each part of the poisoned memory full of the byte that `poison` gives it.
    pub(super) fn attempt(&self, poison: impl Fn(Poisoned) -> u8, watchpoint: Option<&Watchpoint>) -> Finding {
        let KernelLaunch { name, config, simulated: SimLaunch { sim_kernel, code, .. }, .. } = self.launch;
        let options = self.options;
        self.guards.reset(poison(Poisoned::Guards));
        for &(run, position) in &self.unwritten {
            // SAFETY: it is part of an operand, and no thread is running.
            unsafe { bytes(run) }.fill(poison(Poisoned::Argument(position)));
        }

        let is_users = sim_kernel.code != Code::Builtin;
        let checked = (is_users && options.kernel_checker).then(|| self.seen_arguments());
        let runs = self.unwritten.iter().filter(|&&(_, position)| poison(Poisoned::Argument(position)) == POISON);
        let unwritten: Vec<_> = runs.map(|&(run, _)| on_host(run.start)..on_host(run.end())).collect();
        let look = watchpoint.map(Watchpoint::begin);
        let absent_lane = |read: ThreadAction| {
            let mut reads = self.absent_lanes.borrow_mut();
            let number = reads.iter().position(|earlier| earlier.at == read.at).unwrap_or_else(|| {
                reads.push(read);
                reads.len() - 1
            });
            poison(Poisoned::AbsentLanes(number))
        };
        let launch = Launch {
            kernel: name,
            grid: config.grid(),
            block: config.block(),
            cluster_blocks: config.cluster_blocks(),
            is_cooperative: config.is_cooperative(),
            dynamic_shared_bytes: config.shared_memory(),
            stack_bytes: sim_kernel.stack_bytes,
            multiprocessors: options.multiprocessors,
            capability: sim_kernel.capability,
            seed: self.seed,
            step_limit: if is_users { options.step_limit } else { u64::MAX },
            unhurried_steps: if is_users { UNHURRIED_STEPS.min(options.step_limit / 16) } else { 0 },
            checked: checked.as_deref(),
            unwritten: &unwritten,
            shared_poison: poison(Poisoned::Shared),
            may_use_statics: is_users,
            absent_lane: (is_users && options.strict).then_some(&absent_lane),
            after_thread_ran: look.as_ref().map(|look| look as _),
        };
        code.lock()(&launch)
    }

    fn seen_arguments(&self) -> Vec<Argument> {
        let argument = |operand: &Operand<'_>| Argument {
            name: operand.parameter.name.unwrap_or_default(),
            addresses: on_host(operand.extent.start)..on_host(operand.extent.end()),
            base: on_host(operand.base),
            element_bytes: operand.parameter.element_bytes,
            is_writable: operand.access == Access::Write,
        };
        self.operands.iter().filter(|operand| operand.parameter.reach == Reach::Seen).map(argument).collect()
    }
}

fn on_host(address: DeviceAddress) -> usize {
    host_address(address).as_ptr::<u8>().addr()
}

impl Watchpoint {
    pub fn on(address: DeviceAddress) -> Self {
        Self { address, writer: Cell::new(None) }
    }

    fn begin(&self) -> impl Fn(KernelThread) {
        // SAFETY: the byte is an operand's or a guard's, and is read only while no thread runs.
        let read = || unsafe { host_address(self.address).as_ptr::<u8>().read() };
        let last = Cell::new(read());
        move |thread| {
            if last.replace(read()) != last.get() {
                self.writer.set(Some(thread));
            }
        }
    }

    pub fn name_writer(&self, report: Box<KernelReport>) -> Box<KernelReport> {
        self.writer.get().into_iter().fold(report, |report, writer| report.with(writer, "writes it", None))
    }
}
