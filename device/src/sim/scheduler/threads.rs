//! One block's threads, and which of them runs next.
//!
//! A thread that waits at a barrier or in a warp operation is in no queue here, until whatever ends its wait wakes it.

use std::mem;

use super::coroutine::Coroutine;
use super::grid::Pause;
use super::progress::Polls;
use super::schedule::Schedule;
use crate::backend::position::{Shape, Thread};

#[derive(Default)]
pub struct Threads {
    states: Vec<ThreadState>,
    /// The next is last.
    pub ready: Vec<Thread>,
    /// Those that seem to spin. They run when no other can.
    pub spinning: Vec<Thread>,
    unfinished: usize,
    /// Set when another block may go next.
    pub pause: Option<Pause>,
}

pub struct ThreadState {
    pub position: [u32; 3],
    pub suspended: Option<Coroutine>,
    pub polls: Polls,
}

impl Threads {
    pub fn new(shape: Shape) -> Self {
        let state = |position| ThreadState { position, suspended: None, polls: Polls::default() };
        let states = shape.thread_positions().map(state).collect();
        Self { states, ready: Vec::new(), spinning: Vec::new(), unfinished: 0, pause: None }
    }

    /// Makes all of them ready, for a new block.
    pub fn begin(&mut self, schedule: &mut Schedule) {
        self.unfinished = self.states.len();
        self.wake(Thread::all(self.states.len()), schedule);
    }

    #[inline]
    pub fn state(&mut self, thread: Thread) -> &mut ThreadState {
        &mut self.states[thread.index()]
    }

    /// Lets `threads` go next, in an order of the seed's.
    pub fn wake(&mut self, threads: impl Iterator<Item = Thread>, schedule: &mut Schedule) {
        let start = self.ready.len();
        self.ready.extend(threads);
        schedule.shuffle(&mut self.ready[start..]);
    }

    /// Returns whether there were any.
    pub fn wake_spinning(&mut self, schedule: &mut Schedule) -> bool {
        let spinning = mem::take(&mut self.spinning);
        self.wake(spinning.iter().copied(), schedule);
        !spinning.is_empty()
    }

    /// Puts `thread` behind some of the ready ones, and lets another block go next.
    #[inline]
    pub fn requeue(&mut self, thread: Thread, schedule: &mut Schedule) {
        self.ready.insert(schedule.place(self.ready.len()), thread);
        self.pause = Some(Pause::Yielded);
    }

    /// Notes that a thread has ended. Returns the next if that has not begun, and so can take over the coroutine.
    #[inline]
    pub fn end_and_begin_next(&mut self) -> Option<Thread> {
        self.unfinished -= 1;
        if self.unfinished == 0 {
            self.pause = Some(Pause::Ended);
        }
        self.ready.pop_if(|next| self.states[next.index()].suspended.is_none())
    }
}

/// Any that are still suspended are of a launch that has failed.
impl Drop for Threads {
    fn drop(&mut self) {
        self.states.iter_mut().filter_map(|state| state.suspended.take()).for_each(Coroutine::unwind);
    }
}
