//! Runs a launch that has reached the head of its stream.
//!
//! `tidegate-device` runs the threads, and checks each access through its own types. What it cannot see is judged here,
//! by its effects: on the memory around the arguments (`guards`), and on the results of a second run (`doubt`).

mod doubt;
mod guards;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use tidegate_device::__private::{Argument, Finding, Launch, POISON};

use super::checker::Buffer;
use super::kernel::guards::Guards;
use super::options::SimulationOptions;
use super::space::{AddressSpace, host_address};
use crate::driver::{Access, Code, Extent, Formal, LaunchConfig, Outline, Reach, SimCode, SimOperand};
use crate::error::{KernelReport, KernelThread, ThreadAction};
use crate::id::DeviceAddress;

/// For so many steps with no progress, a user's thread may well be at work while another waits for it with a timeout. A
/// built-in kernel waits for none of its own threads, so its clock speeds up at once.
const UNHURRIED_STEPS: u64 = 1 << 20;

pub struct KernelRun {
    pub name: String,
    pub config: LaunchConfig,
    pub outline: Arc<Outline>,
    /// Each that has any bytes, with its buffer if that is known.
    pub operands: Vec<(SimOperand, Option<Buffer>)>,
    pub code: SimCode,
    pub seed: u64,
    pub options: SimulationOptions,
}

/// Memory that holds poison when a run begins.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Poisoned {
    /// What is unwritten of the argument at this position.
    Argument(usize),
    Shared,
    Guards,
    /// What the shuffle with this number reads from lanes outside its mask.
    AbsentLanes(usize),
}

/// A launch whose operands are mapped, and are its own.
struct Trial<'a> {
    run: &'a KernelRun,
    guards: Guards,
    /// With each run of bytes, its parameter's position.
    unwritten: Vec<(Extent, usize)>,
    /// The first read of an absent lane by each line that has made one.
    absent_lanes: RefCell<Vec<ThreadAction>>,
}

/// Finds which thread changes a byte, by looking whenever one has had its turn.
struct Lookout {
    address: DeviceAddress,
    writer: Cell<Option<KernelThread>>,
}

impl KernelRun {
    /// # Safety
    /// The operands must be mapped in `space`, and nothing else may use them or any device memory meanwhile.
    pub unsafe fn run(&self, space: &AddressSpace) -> Finding {
        let unwritten = self.operands.iter().flat_map(|(operand, buffer)| {
            let contents = buffer.iter().flat_map(|buffer| &buffer.contents);
            contents.flat_map(|contents| contents.unwritten(operand.extent)).map(|run| (run, operand.position))
        });
        let mut unwritten: Vec<_> = unwritten.collect();
        unwritten.sort_by_key(|(run, _)| host_address(run.start).as_ptr::<u8>());
        // SAFETY: the contract is the same.
        let guards = unsafe {
            unwritten.iter().for_each(|&(run, _)| bytes(run).fill(POISON));
            Guards::around(self, space)
        };
        let trial = Trial { run: self, guards, unwritten, absent_lanes: RefCell::default() };
        if self.options.strict { trial.run_in_doubt() } else { trial.run_once() }
    }

    fn formal(&self, operand: &SimOperand) -> Formal {
        self.outline.parameters[operand.position]
    }

    /// The parameter at `position`, for people.
    fn parameter(&self, position: usize) -> String {
        let name = self.outline.parameters[position].name;
        name.map_or_else(|| format!("argument {position}"), |name| format!("`{name}`"))
    }

    /// Which element of its argument is at `address`, which may lie before or beyond that.
    fn element(&self, operand: &SimOperand, address: DeviceAddress) -> String {
        let offset = address.get().wrapping_sub(operand.cache.unwrap_or(operand.extent.start).get()) as i64;
        let index = offset.div_euclid(self.formal(operand).element_bytes as i64);
        format!("element {index} of {}", self.parameter(operand.position))
    }

    fn seen_arguments(&self) -> Vec<Argument> {
        let place = |address| host_address(address).as_ptr::<u8>().addr();
        let seen = self.operands.iter().map(|(it, _)| (it, self.formal(it))).filter(|(_, it)| it.reach == Reach::Seen);
        let argument = |(operand, formal): (&SimOperand, Formal)| Argument {
            name: formal.name.unwrap_or_default(),
            addresses: place(operand.extent.start)..place(operand.extent.end()),
            base: place(operand.cache.unwrap_or(operand.extent.start)),
            element_bytes: formal.element_bytes,
            is_writable: operand.access == Access::Write,
        };
        seen.map(argument).collect()
    }
}

impl Trial<'_> {
    fn run_once(&self) -> Finding {
        self.attempt(|_| POISON, None)?;
        let Some(address) = self.guards.first_change() else { return Ok(()) };
        let lookout = Lookout::on(address);
        _ = self.attempt(|_| POISON, Some(&lookout));
        Err(lookout.name_writer(guards::report(self.run, address)))
    }

    /// Runs the code, with each part of the poisoned memory full of the byte that `poison` gives it.
    fn attempt(&self, poison: impl Fn(Poisoned) -> u8, lookout: Option<&Lookout>) -> Finding {
        let KernelRun { name, config, outline, code, seed, options, .. } = self.run;
        self.guards.reset(poison(Poisoned::Guards));
        for &(run, position) in &self.unwritten {
            // SAFETY: it is part of an operand, and no thread is running.
            unsafe { bytes(run) }.fill(poison(Poisoned::Argument(position)));
        }
        let code = &*code.lock();
        if outline.code == Code::Body {
            code();
            return Ok(());
        }

        let is_users = outline.code != Code::Builtin;
        let checked = (is_users && options.kernel_checker).then(|| self.run.seen_arguments());
        let runs = self.unwritten.iter().filter(|&&(_, position)| poison(Poisoned::Argument(position)) == POISON);
        // SAFETY: as above.
        let unwritten: Vec<_> = runs.map(|&(run, _)| unsafe { bytes(run) }.as_ptr_range()).collect();
        let after_turn = lookout.map(Lookout::begin);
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
            dynamic_shared_bytes: config.shared_memory(),
            stack_bytes: outline.stack_bytes,
            multiprocessors: options.multiprocessors,
            seed: *seed,
            step_limit: if is_users { options.step_limit } else { u64::MAX },
            unhurried_steps: if is_users { UNHURRIED_STEPS.min(options.step_limit / 16) } else { 0 },
            checked: checked.as_deref(),
            unwritten: &unwritten.iter().map(|run| run.start.addr()..run.end.addr()).collect::<Vec<_>>(),
            shared_poison: poison(Poisoned::Shared),
            may_use_statics: is_users,
            absent_lane: (is_users && options.strict).then_some(&absent_lane),
            after_turn: after_turn.as_ref().map(|look| look as _),
        };
        launch.run(code)
    }
}

impl Lookout {
    fn on(address: DeviceAddress) -> Self {
        Self { address, writer: Cell::new(None) }
    }

    fn begin(&self) -> impl Fn(KernelThread) {
        // SAFETY: the byte is an operand's or a guard's, and is read only between turns.
        let read = || unsafe { host_address(self.address).as_ptr::<u8>().read() };
        let last = Cell::new(read());
        move |thread| {
            if last.replace(read()) != last.get() {
                self.writer.set(Some(thread));
            }
        }
    }

    fn name_writer(&self, report: Box<KernelReport>) -> Box<KernelReport> {
        self.writer.get().into_iter().fold(report, |report, writer| report.with(writer, "writes it", None))
    }
}

/// Where two runs of bytes first have a pair that differs and `matters`.
fn first_difference(ours: &[u8], theirs: &[u8], matters: impl Fn((u8, u8)) -> bool) -> Option<usize> {
    // Whole chunks are compared by `memcmp`, which is quick in a debug build too.
    const CHUNK: usize = 1024;
    ours.chunks(CHUNK).zip(theirs.chunks(CHUNK)).enumerate().find_map(|(number, (ours, theirs))| {
        let theirs = Some(&theirs[..ours.len()]).filter(|&theirs| theirs != ours)?;
        let offset = ours.iter().zip(theirs).position(|(&our, &their)| our != their && matters((our, their)))?;
        Some(number * CHUNK + offset)
    })
}

/// # Safety
/// The memory must be the caller's alone while it uses the result.
unsafe fn bytes<'a>(extent: Extent) -> &'a mut [u8] {
    // SAFETY: the contract is the same.
    unsafe { std::slice::from_raw_parts_mut(host_address(extent.start).as_ptr(), extent.bytes) }
}
