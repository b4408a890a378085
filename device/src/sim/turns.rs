//! Taking turns: which of a block's threads runs next, and on which coroutine.
//!
//! A coroutine runs one thread after another as plain calls, until one has to give way, and then is that thread's. So threads
//! that never wait share one.

use std::cell::{Cell, RefCell};
use std::{mem, ptr};

use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::grid::Pause;
use super::launch::Run;
use super::overflow::{self, Overflow};
use super::position::{Shape, THREAD, Thread};
use super::progress::Polls;
use super::report::KernelBug;
use super::stack::Stack;

pub struct Turns {
    threads: Vec<Seat>,
    queue: RefCell<Queue>,
}

struct Seat {
    position: [u32; 3],
    /// Here while the thread is suspended.
    coroutine: Cell<Option<Suspended>>,
    polls: Cell<Polls>,
    /// Null unless the thread has begun, and has not ended.
    yielder: Cell<*const Yielder<(), ()>>,
}

/// A coroutine, and the start of its stack.
type Suspended = (Coroutine<(), (), (), Stack>, usize);

#[derive(Default)]
struct Queue {
    /// The next is last.
    ready: Vec<Thread>,
    /// Those that gave way with nothing to wait for. They run when no other can.
    spinning: Vec<Thread>,
    unfinished: usize,
    /// Whether another block may go next.
    has_given_way: bool,
}

impl Turns {
    pub fn new(shape: Shape) -> Self {
        let seat = |position| Seat {
            position,
            coroutine: Cell::new(None),
            polls: Cell::default(),
            yielder: Cell::new(ptr::null()),
        };
        Self { threads: shape.thread_positions().map(seat).collect(), queue: RefCell::default() }
    }

    /// Unwinds the threads that are suspended.
    pub fn abandon(&self) {
        for (coroutine, start_of_stack) in self.threads.iter().filter_map(|seat| seat.coroutine.take()) {
            overflow::watch(Some(start_of_stack));
            drop(coroutine);
        }
    }
}

impl Run<'_> {
    pub fn everyone(&self) -> impl Iterator<Item = Thread> + Clone + use<> {
        (0..self.shape.block_threads() as u16).map(Thread)
    }

    pub fn begin_threads(&self) {
        self.block().turns.queue.borrow_mut().unfinished = self.shape.block_threads();
        self.wake(self.everyone());
    }

    /// Lets `threads` go next in their block, in an order of the seed's.
    pub fn wake(&self, threads: impl Iterator<Item = Thread>) {
        let ready = &mut self.block().turns.queue.borrow_mut().ready;
        let start = ready.len();
        ready.extend(threads);
        self.random.borrow_mut().shuffle(&mut ready[start..]);
    }

    /// Runs the block's threads until it is another block's turn.
    pub fn run_block(&self) -> Pause {
        let turns = &self.block().turns;
        loop {
            let mut queue = turns.queue.borrow_mut();
            if mem::take(&mut queue.has_given_way) {
                return Pause::GaveWay;
            }
            let (next, unfinished) = (queue.ready.pop(), queue.unfinished);
            drop(queue);
            if let Some(thread) = next {
                self.resume(turns, thread);
            } else if unfinished == 0 {
                return Pause::Ended;
            } else if !self.tell_active_lanes() {
                let spinning = mem::take(&mut turns.queue.borrow_mut().spinning);
                if spinning.is_empty() {
                    self.stop(self.report_stuck_block());
                }
                self.wake(spinning.into_iter());
                return Pause::Spins;
            }
        }
    }

    /// Suspends the calling thread until it has been woken, and its turn has come.
    #[inline(always)]
    pub fn give_way(&self) {
        // SAFETY: this is the yielder of the coroutine that the thread is on.
        unsafe { &*self.block().turns.threads[self.thread.get().index()].yielder.get() }.suspend(());
    }

    /// Now and then, as the seed picks, lets other threads go first, of this block or another.
    #[inline]
    pub fn interleave(&self) {
        let is_spinning = self.progress.is_repeated(self.polls().get());
        // A thread that is suspended while it unwinds could not be unwound again.
        if !is_spinning && self.habit.gives_way(&mut self.random.borrow_mut()) && !std::thread::panicking() {
            self.step_aside();
        }
    }

    /// Lets other threads go first, of this block or another.
    pub fn step_aside(&self) {
        let mut queue = self.block().turns.queue.borrow_mut();
        let place = self.habit.place(queue.ready.len(), &mut self.random.borrow_mut());
        queue.ready.insert(place, self.thread.get());
        queue.has_given_way = true;
        drop(queue);
        self.give_way();
    }

    /// What the running thread has been looking at.
    #[inline]
    pub fn polls(&self) -> &Cell<Polls> {
        &self.block().turns.threads[self.thread.get().index()].polls
    }

    /// Gives way to every thread that has something better to do.
    pub fn spin(&self) {
        self.block().turns.queue.borrow_mut().spinning.push(self.thread.get());
        self.give_way();
    }

    #[inline(always)]
    fn switch_to(&self, turns: &Turns, thread: Thread) {
        self.thread.set(thread);
        THREAD.set(turns.threads[thread.index()].position);
    }

    #[inline(always)]
    fn resume(&self, turns: &Turns, thread: Thread) {
        self.switch_to(turns, thread);
        let (mut coroutine, start_of_stack) = turns.threads[thread.index()].coroutine.take().unwrap_or_else(|| {
            let stack = self.stacks.borrow_mut().take();
            let start_of_stack = stack.start;
            (
                Coroutine::with_stack(stack, |yielder, ()| Run::with((), |run| run.run_new_threads(yielder))),
                start_of_stack,
            )
        });
        overflow::watch(Some(start_of_stack));
        match coroutine.resume(()) {
            CoroutineResult::Return(()) => return self.stacks.borrow_mut().give_back(coroutine.into_stack()),
            CoroutineResult::Yield(()) if Overflow::Left.is_current() => mem::forget(coroutine),
            CoroutineResult::Yield(()) => {
                turns.threads[self.thread.get().index()].coroutine.set(Some((coroutine, start_of_stack)))
            }
        }
        self.end_turn();
    }

    /// Runs the current thread, and then each next one that has not begun.
    fn run_new_threads(&self, yielder: &Yielder<(), ()>) {
        let turns = &self.block().turns;
        loop {
            let seat = &turns.threads[self.thread.get().index()];
            seat.yielder.set(yielder);
            (self.kernel)();
            if Run::try_with(|_| ()).is_none() {
                self.stop(self.report_panic(&"it was caught, which a GPU cannot do"));
            }
            seat.yielder.set(ptr::null());
            self.progress.advance();
            self.progress.stop_idling();
            self.end_turn();

            let Queue { ready, unfinished, .. } = &mut *turns.queue.borrow_mut();
            *unfinished -= 1;
            let Some(next) = ready.pop_if(|next| turns.threads[next.index()].yielder.get().is_null()) else { return };
            self.switch_to(turns, next);
        }
    }

    #[inline(always)]
    fn end_turn(&self) {
        self.check_stack();
        self.check(self.block().shared.borrow().check_end(self, Some(self.thread.get())));
        if let Some(after_turn) = self.launch.after_turn {
            after_turn(self.me());
        }
    }

    #[inline(always)]
    pub fn check_stack(&self) {
        if !Overflow::None.is_current() {
            self.stop_for_overflow();
        }
    }

    #[cold]
    fn stop_for_overflow(&self) -> ! {
        let problem = format!("a thread needs more than {} KiB", self.stacks.borrow().bytes >> 10);
        let report = self.report(KernelBug::StackOverflow, problem, super::report::STACK_ADVICE);
        self.stop(report.with(self.me(), "runs out", None))
    }
}
