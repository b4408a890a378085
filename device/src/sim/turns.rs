//! Taking turns: which of a block's threads runs next, and on which stack.
//!
//! A thread starts as a plain call. Only if it has to give way are the others made coroutines, which it then runs
//! from where it stands until its own turn comes again. So threads that never wait cost no coroutine.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use fastrand::Rng;

use super::launch::{Run, leave};
use super::position::{Shape, THREAD, Thread, positions};

/// As much as a thread can have on a GPU. The host backs only the pages that are touched.
const STACK_BYTES: usize = 512 << 10;

/// Stacks that no launch is using.
static SPARE_STACKS: Mutex<Vec<DefaultStack>> = Mutex::new(Vec::new());

pub struct Turns {
    current: Cell<Thread>,
    /// The thread that is a plain call, while there is one.
    direct: Cell<Option<Thread>>,
    threads: Vec<Seat>,
    queue: RefCell<Queue>,
    stacks: RefCell<Vec<DefaultStack>>,
}

struct Seat {
    position: [u32; 3],
    /// Here while the thread is suspended.
    coroutine: Cell<Option<Coroutine<(), (), ()>>>,
    yielder: Cell<*const Yielder<(), ()>>,
}

struct Queue {
    /// The next is last.
    ready: Vec<Thread>,
    /// Those that gave way with nothing to wait for. They run when no other can.
    spinning: Vec<Thread>,
    unfinished: usize,
    random: Rng,
}

impl Turns {
    pub fn new(shape: Shape, seed: u64) -> Self {
        let seat = |position| Seat { position, coroutine: Cell::new(None), yielder: Cell::new(ptr::null()) };
        let queue = Queue { ready: Vec::new(), spinning: Vec::new(), unfinished: 0, random: Rng::with_seed(seed) };
        Self {
            current: Cell::default(),
            direct: Cell::default(),
            threads: positions(shape.block).map(seat).collect(),
            queue: RefCell::new(queue),
            stacks: RefCell::default(),
        }
    }

    #[inline]
    pub fn current(&self) -> Thread {
        self.current.get()
    }

    pub fn everyone(&self) -> impl Iterator<Item = Thread> + Clone + use<> {
        (0..self.threads.len() as u16).map(Thread)
    }

    /// Lets `threads` go next, in an order of the seed's.
    pub fn wake(&self, threads: impl Iterator<Item = Thread>) {
        let Queue { ready, random, .. } = &mut *self.queue.borrow_mut();
        let start = ready.len();
        ready.extend(threads);
        random.shuffle(&mut ready[start..]);
    }

    #[inline]
    fn switch_to(&self, thread: Thread) {
        self.current.set(thread);
        THREAD.set(self.threads[thread.index()].position);
    }

    fn stack(&self) -> DefaultStack {
        let spare = || SPARE_STACKS.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let known = self.stacks.borrow_mut().pop().or_else(spare);
        known.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("the host has no room for a thread's stack"))
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        if !self.stacks.get_mut().is_empty() {
            SPARE_STACKS.lock().unwrap_or_else(PoisonError::into_inner).append(self.stacks.get_mut());
        }
    }
}

impl Run<'_> {
    /// Runs every thread of the block to its end.
    pub fn run_block(&self) {
        let turns = &self.turns;
        turns.queue.borrow_mut().unfinished = turns.threads.len();
        turns.wake(turns.everyone());
        while let Some(thread) = self.next_turn() {
            if let Some(coroutine) = turns.threads[thread.index()].coroutine.take() {
                self.resume(thread, coroutine);
            } else {
                turns.direct.set(Some(thread));
                turns.switch_to(thread);
                self.run_thread();
                turns.direct.set(None);
                self.end_turn();
            }
        }
    }

    /// Suspends the calling thread until it has been woken, and its turn has come.
    #[inline(always)]
    pub fn give_way(&self) {
        let (turns, me) = (&self.turns, self.turns.current());
        if turns.direct.get() != Some(me) {
            // SAFETY: this is the thread's own yielder, which lives as long as its coroutine.
            return unsafe { &*turns.threads[me.index()].yielder.get() }.suspend(());
        }
        self.run_others(me);
    }

    #[inline(never)]
    fn run_others(&self, me: Thread) {
        let turns = &self.turns;
        self.end_turn();
        while let Some(other) = self.next_turn().filter(|&next| next != me) {
            let suspended = turns.threads[other.index()].coroutine.take();
            self.resume(other, suspended.unwrap_or_else(|| Coroutine::with_stack(turns.stack(), start_coroutine)));
        }
        turns.switch_to(me);
    }

    /// Gives way to every thread that has something better to do.
    pub fn spin(&self) {
        self.progress.stop_idling();
        self.turns.queue.borrow_mut().spinning.push(self.turns.current());
        self.give_way();
    }

    fn run_thread(&self) {
        (self.kernel)();
        if Run::try_with(|_| ()).is_none() {
            self.stop(self.report_panic(&"it was caught, which a GPU cannot do"));
        }
        self.turns.queue.borrow_mut().unfinished -= 1;
        self.progress.advance();
        self.progress.stop_idling();
    }

    #[inline(always)]
    fn resume(&self, thread: Thread, mut coroutine: Coroutine<(), (), ()>) {
        self.turns.switch_to(thread);
        let unwinding = LeaveOnDrop;
        let outcome = coroutine.resume(());
        std::mem::forget(unwinding);
        match outcome {
            CoroutineResult::Yield(()) => self.turns.threads[thread.index()].coroutine.set(Some(coroutine)),
            CoroutineResult::Return(()) => self.turns.stacks.borrow_mut().push(coroutine.into_stack()),
        }
        self.end_turn();
    }

    #[inline(always)]
    fn end_turn(&self) {
        self.check(self.shared.borrow().check_end(self, Some(self.turns.current())));
        if let Some(after_turn) = self.launch.after_turn {
            after_turn(self.me());
        }
    }

    /// `None` when every thread has ended.
    #[inline]
    fn next_turn(&self) -> Option<Thread> {
        let next = self.turns.queue.borrow_mut().ready.pop();
        next.or_else(|| self.next_turn_when_none_is_ready())
    }

    #[cold]
    fn next_turn_when_none_is_ready(&self) -> Option<Thread> {
        if self.turns.queue.borrow().unfinished == 0 {
            return None;
        }
        if !self.tell_active_lanes() {
            let spinning = std::mem::take(&mut self.turns.queue.borrow_mut().spinning);
            self.progress.pass_time();
            self.turns.wake(spinning.into_iter());
        }
        let next = self.turns.queue.borrow_mut().ready.pop();
        next.or_else(|| self.stop(self.report_deadlock()))
    }
}

/// A thread that has unwound is gone, so the destructors of the one that ran it must find no launch to wait in.
struct LeaveOnDrop;

impl Drop for LeaveOnDrop {
    fn drop(&mut self) {
        leave();
    }
}

fn start_coroutine(yielder: &Yielder<(), ()>, (): ()) {
    Run::with((), |run| {
        run.turns.threads[run.turns.current().index()].yielder.set(yielder);
        run.run_thread();
    });
}
