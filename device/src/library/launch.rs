//! A launch on its way into a library, and a report on its way out.

use std::cell::Cell;

use super::abi::{Callback, Slice, Text};
use crate::backend::exports::{
    Argument, Finding, KernelBug, KernelReport, KernelThread, Launch, SourceLine, ThreadAction,
};

/// The fields that are listed cross as they are.
macro_rules! plain_launch {
    ($($field:ident: $type:ty,)*) => {
        /// A [`Launch`].
        #[repr(C)]
        pub struct PlainLaunch<'a> {
            $($field: $type,)*
            kernel: Text<'a>,
            capability: [u32; 2],
            checked: Option<&'a Slice<'a, PlainArgument>>,
            unwritten: Slice<'a, [usize; 2]>,
            absent_lane: Option<&'a Callback<'a, PlainAction<'static>, u8>>,
            after_thread_ran: Option<&'a Callback<'a, KernelThread>>,
        }

        impl PlainLaunch<'_> {
            /// Has `run` take the launch to a library, which calls back with any bug that it finds.
            pub fn pass(launch: &Launch<'_>, run: impl FnOnce(&PlainLaunch<'_>, Callback<'_, PlainReport<'_>>)) -> Finding {
                let Launch { $($field,)* kernel, capability, checked, unwritten, absent_lane, after_thread_ran } = *launch;
                let checked = checked.map(|all| Vec::from_iter(all.iter().map(PlainArgument::of)));
                let unwritten = Vec::from_iter(unwritten.iter().map(|run| [run.start, run.end]));
                let absent_lane = absent_lane.map(|ask| move |read: &PlainAction<'_>| ask(read.get()));
                let after_thread_ran = after_thread_ran.map(|tell| move |thread: &KernelThread| tell(*thread));
                let found = Cell::new(None);
                run(
                    &PlainLaunch {
                        $($field,)*
                        kernel: kernel.into(),
                        capability: capability.into(),
                        checked: checked.as_deref().map(Slice::of).as_ref(),
                        unwritten: Slice::of(&unwritten),
                        absent_lane: absent_lane.as_ref().map(Callback::of).as_ref(),
                        after_thread_ran: after_thread_ran.as_ref().map(Callback::of).as_ref(),
                    },
                    Callback::of(&|report: &PlainReport<'_>| found.set(Some(report.get(kernel)))),
                );
                found.into_inner().map_or(Ok(()), Err)
            }

            /// Calls `kernel` as each thread.
            pub fn run(&self, kernel: &dyn Fn(), report: Callback<'_, PlainReport<'_>>) {
                let checked = self.checked.map(|all| Vec::from_iter(all.iter().map(PlainArgument::get)));
                let unwritten = Vec::from_iter(self.unwritten.iter().map(|&[start, end]| start..end));
                // SAFETY: the closures of `pass` take their arguments with any lifetime.
                let absent_lane = self.absent_lane.map(|ask| move |read| unsafe { ask.call(&PlainAction::of(&read)) });
                // SAFETY: likewise.
                let after_thread_ran = self.after_thread_ran.map(|tell| move |id: KernelThread| unsafe { tell.call(&id) });
                let launch = Launch {
                    $($field: self.$field,)*
                    kernel: self.kernel.get(),
                    capability: self.capability.into(),
                    checked: checked.as_deref(),
                    unwritten: &unwritten,
                    absent_lane: absent_lane.as_ref().map(|ask| ask as _),
                    after_thread_ran: after_thread_ran.as_ref().map(|tell| tell as _),
                };
                if let Err(found) = launch.run(kernel) {
                    let threads = Vec::from_iter(found.threads.iter().map(PlainAction::of));
                    let (problem, advice) = (found.problem.as_str().into(), found.advice.as_str().into());
                    // SAFETY: likewise.
                    unsafe { report.call(&PlainReport { bug: found.bug, problem, threads: Slice::of(&threads), advice }) };
                }
            }
        }
    };
}

plain_launch! {
    grid: [u32; 3],
    block: [u32; 3],
    cluster_blocks: u32,
    is_cooperative: bool,
    dynamic_shared_bytes: usize,
    stack_bytes: usize,
    multiprocessors: u32,
    seed: u64,
    step_limit: u64,
    unhurried_steps: u64,
    shared_poison: u8,
    may_use_statics: bool,
}

#[repr(C)]
struct PlainArgument {
    name: Text<'static>,
    addresses: [usize; 2],
    base: usize,
    element_bytes: usize,
    is_writable: bool,
}

impl PlainArgument {
    fn of(&Argument { name, ref addresses, base, element_bytes, is_writable }: &Argument) -> Self {
        Self { name: name.into(), addresses: [addresses.start, addresses.end], base, element_bytes, is_writable }
    }

    fn get(&self) -> Argument {
        let Self { ref name, addresses: [start, end], base, element_bytes, is_writable } = *self;
        Argument { name: name.get(), addresses: start..end, base, element_bytes, is_writable }
    }
}

/// A [`KernelReport`], but for the kernel's name.
#[repr(C)]
pub struct PlainReport<'a> {
    bug: KernelBug,
    problem: Text<'a>,
    threads: Slice<'a, PlainAction<'a>>,
    advice: Text<'a>,
}

impl PlainReport<'_> {
    fn get(&self, kernel: &str) -> Box<KernelReport> {
        let mut report = KernelReport::new(self.bug, kernel, self.problem.get(), self.advice.get());
        report.threads.extend(self.threads.iter().map(PlainAction::get));
        report
    }
}

#[repr(C)]
struct PlainAction<'a> {
    id: KernelThread,
    action: Text<'a>,
    file: Text<'a>,
    /// Zero if the place is not known.
    line: u32,
}

impl<'a> PlainAction<'a> {
    fn of(ThreadAction { id, action, at }: &'a ThreadAction) -> Self {
        let (file, line) = at.as_ref().map_or(("", 0), |at| (&at.file, at.line));
        Self { id: *id, action: action.as_str().into(), file: file.into(), line }
    }

    fn get(&self) -> ThreadAction {
        let at = (self.line > 0).then(|| SourceLine::new(self.file.get(), self.line));
        ThreadAction { id: self.id, action: self.action.get().into(), at }
    }
}
