//! The loop that runs a launch, from its first block to its end or its first bug.
//!
//! A coroutine runs one thread after another as plain calls, until one yields, and from then on is that thread's. So threads
//! that never wait share one.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::Once;
use std::{mem, panic};

use super::config::Launch;
use super::position::{self, BlockNumber, Thread};
use super::report::{Finding, KernelBug, KernelReport, SourceLine, advice, panic_message};
use super::run::{self, Block, Run};
use super::scheduler::{Coroutine, Pause, overflow};

thread_local! {
    static PANIC_SITE: Cell<Option<SourceLine>> = const { Cell::new(None) };
}

impl Launch<'_> {
    /// Calls `kernel` as each thread of the launch, until all have ended or one shows a bug.
    pub fn run(&self, kernel: &dyn Fn()) -> Finding {
        note_sites_of_panics();
        overflow::prepare();
        PANIC_SITE.take();
        let run = RefCell::new(Run::new(self, kernel));
        let finding = position::within(self.shape(), || {
            run::enter(&run, || run_grid(&run))
                .unwrap_or_else(|payload| Err(payload.downcast().unwrap_or_else(|panic| report_panic(&*panic))))
        });
        let finding = run.into_inner().checker.conclude(finding);
        finding.map_err(|report| Box::new(KernelReport { kernel: self.kernel.into(), ..*report }))
    }
}

fn run_grid(cell: &RefCell<Run<'_>>) -> Finding {
    let mut last = None;
    loop {
        let Some(number) = cell.borrow_mut().pick_block(last) else { return Ok(()) };
        let pause = run_block(cell)?;
        let run = &mut *cell.borrow_mut();
        run.grid.note(pause);
        last = Some(number);
        if pause == Pause::Ended {
            run.block.pipeline.end_block()?;
            run.multicasts.end_block()?;
            run.block.shared.end_block(run.launch)?;
            run.checker.end_block()?;
            if run.launch.is_cooperative {
                run.grid_barrier.end_block(run.grid_calls())?;
                run.block.grid_barriers = 0;
            }
            last = None;
        }
    }
}

/// Runs a block's threads until another block may go next.
fn run_block(cell: &RefCell<Run<'_>>) -> Finding<Pause> {
    let mut run = cell.borrow_mut();
    let stack_bytes = run.launch.stack_bytes;
    loop {
        if let Some(pause) = run.block.threads.pause.take() {
            return Ok(pause);
        }
        let Some(thread) = run.block.threads.ready.pop() else {
            match run.unblock()? {
                Some(pause) => return Ok(pause),
                None => continue,
            }
        };
        run.switch_thread(thread);
        let suspended = run.block.threads.state(thread).suspended.take();
        let mut coroutine = suspended.unwrap_or_else(|| Coroutine::new(run.stacks.take(), coroutine_body));
        drop(run);
        let is_suspended = coroutine.resume();
        if overflow::is_stranded() {
            // It can be neither resumed nor unwound, and may have the cell borrowed.
            mem::forget(coroutine);
            return Err(overflow::report(stack_bytes));
        }
        run = cell.borrow_mut();
        if is_suspended {
            let thread = run.thread;
            run.block.threads.state(thread).suspended = Some(coroutine);
            run.after_thread_ran()?;
        } else {
            run.stacks.give_back(coroutine.into_stack());
        }
    }
}

fn coroutine_body() {
    run::with_cell(|cell| run_new_threads(cell).unwrap_or_else(|report| cell.borrow().stop(report)));
}

/// Runs the current thread, and then each next one that has not begun.
fn run_new_threads(cell: &RefCell<Run<'_>>) -> Finding {
    let kernel = cell.borrow().kernel;
    loop {
        kernel();
        if run::with_cell(|_| ()).is_none() {
            return Err(report_panic(&"it was caught, which a GPU cannot do"));
        }
        let run = &mut *cell.borrow_mut();
        run.progress.end_thread();
        run.after_thread_ran()?;
        let Some(next) = run.block.threads.end_and_begin_next() else { return Ok(()) };
        run.switch_thread(next);
    }
}

impl Run<'_> {
    /// Picks the next block and makes it the running one, unless all have ended. `last` has just yielded.
    #[inline]
    fn pick_block(&mut self, last: Option<BlockNumber>) -> Option<BlockNumber> {
        let next = self.grid.pick(last, &mut self.schedule, &mut self.progress)?;
        if last != Some(next) {
            self.switch_block(last, next);
        }
        Some(next)
    }

    fn switch_block(&mut self, last: Option<BlockNumber>, next: BlockNumber) {
        let (shape, paused) = (self.launch.shape(), self.paused.remove(&next));
        let is_new = paused.is_none();
        if let Some(last) = last {
            self.block.saved_steps = self.progress.pause_block();
            self.checker.pause_block(&mut self.block.saved_regions);
            self.statics.save(&mut self.block.saved_statics);
            let block = paused.or_else(|| self.spare.pop()).unwrap_or_else(|| Block::new(shape));
            self.paused.insert(last, mem::replace(&mut self.block, block));
        } else if let Some(block) = paused {
            self.spare.push(mem::replace(&mut self.block, block));
        }
        if is_new {
            self.block.threads.begin(&mut self.schedule);
        }
        position::BLOCK.set(shape.block_position(next));
        self.progress.enter_block(mem::take(&mut self.block.saved_steps));
        self.checker.enter_block(next, &mut self.block.saved_regions);
        self.statics.restore(&mut self.block.saved_statics, self.launch.shared_poison);
    }

    /// No thread of the block is ready. Wakes some, and says whether the block pauses first.
    fn unblock(&mut self) -> Finding<Option<Pause>> {
        if self.land_loads()? {
            return Ok(None);
        }
        let Block { threads, waits, barrier, warps, pipeline, .. } = &mut self.block;
        if warps.answer_active_lanes(waits, |thread, mask| threads.wake(thread.lanes(mask), &mut self.schedule)) {
            Ok(None)
        } else if threads.wake_spinning(&mut self.schedule) {
            Ok(Some(Pause::Spins))
        } else {
            // A later kind of wait may be stuck only because an earlier one is.
            let report = pipeline.report_stuck_group(waits).or_else(|| warps.report_stuck(waits));
            Err(report.or_else(|| pipeline.report_deadlock(waits)).unwrap_or_else(|| barrier.report_stuck(waits)))
        }
    }

    #[inline(always)]
    fn switch_thread(&mut self, thread: Thread) {
        self.thread = thread;
        position::THREAD.set(self.block.threads.state(thread).position);
    }

    /// Looks for what a thread may have done unseen, before another runs.
    #[inline(always)]
    fn after_thread_ran(&self) -> Finding {
        overflow::check(self.launch.stack_bytes)?;
        self.block.shared.check_after_thread(self.launch)?;
        self.launch.after_thread_ran.inspect(|tell| tell(position::running()));
        Ok(())
    }
}

fn report_panic(payload: &dyn Any) -> Box<KernelReport> {
    const OF_AN_INDEX: [&str; 3] = ["index out of bounds", "range start index", "range end index"];
    let message = panic_message(payload);
    let report = if OF_AN_INDEX.iter().any(|start| message.starts_with(start)) {
        KernelBug::OutOfBounds.report(message, advice::INDEX)
    } else {
        KernelBug::Panic.report(message, "see that line, and the arguments of the launch")
    };
    report.with(position::running(), "panics", PANIC_SITE.take())
}

/// A caught panic does not say where it began, so a hook notes that, and keeps a kernel's panic off the terminal.
/// Every other panic goes to the hook that was there before.
fn note_sites_of_panics() {
    static HOOK: Once = Once::new();
    if cfg!(panic = "unwind") && !std::thread::panicking() {
        HOOK.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |panic| match run::with_cell(|_| run::leave()) {
                Some(()) => PANIC_SITE.set(panic.location().and_then(SourceLine::of)),
                None => earlier(panic),
            }));
        });
    }
}
