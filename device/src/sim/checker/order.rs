//! Happens-before among the threads of a launch, as the PTX memory model has it.
//!
//! A barrier orders a whole block, so it is just a time. All else is a [`Clock`], which a release fence takes a copy
//! of, an atomic write leaves with its word, an atomic read picks up, and an acquire fence makes the reader's own. A fence and
//! its atomic must be in one thread: a barrier passes on only what is known.

use std::mem;
use std::sync::atomic::Ordering::{self, Acquire, Release};

use rustc_hash::FxHashMap;

use super::access::{Kind, Stamp};
use super::asynchronous::Asynchronous;
use super::clock::{Budget, Clock, Key, Time};
use crate::backend::position::{BlockNumber, Thread};
use crate::operations::Scope;

#[derive(Default)]
pub struct Order {
    pub now: Time,
    /// Whether any thread has left a clock for other blocks.
    pub has_released: bool,
    pub running: Resident,
    /// The others that have begun.
    others: Vec<Resident>,
    /// What atomic writes have left for any thread, by address.
    words: Words,
    budget: Budget,
}

/// What the threads of one block know.
#[derive(Default)]
pub struct Resident {
    pub number: BlockNumber,
    /// Whatever the block did before this time, it did before its last barrier.
    pub(super) barrier: Time,
    /// Empty until any of them knows or holds anything.
    pub(super) threads: Vec<Knowledge>,
    /// What their atomic writes have left for one another.
    words: Words,
    /// The address of the word of the grid's barrier, and the one under which the block's current barrier keeps its clock.
    grid_word: Option<(usize, usize)>,
    pub(super) asynchronous: Asynchronous,
}

type Words = FxHashMap<usize, Clock>;

#[derive(Clone, Default)]
pub(super) struct Knowledge {
    pub known: Clock,
    /// What its atomic writes pass on.
    released: Scoped,
    /// What its atomic reads have picked up, and it has yet to acquire.
    picked_up: Scoped,
    /// What the last of them found, which a thread that spins finds again and again.
    found: Scoped,
}

/// A clock for the threads of one block, and the part of it that is for any thread.
#[derive(Clone, Default)]
struct Scoped {
    block: Clock,
    device: Clock,
}

/// Makes room for `thread`.
pub(super) fn knowledge(threads: &mut Vec<Knowledge>, thread: Thread) -> &mut Knowledge {
    if threads.len() <= thread.index() {
        threads.resize_with(thread.index() + 1, Knowledge::default);
    }
    &mut threads[thread.index()]
}

impl Order {
    /// For a block that will go on later.
    pub fn pause_block(&mut self) {
        self.others.push(mem::take(&mut self.running));
    }

    pub fn enter_block(&mut self, number: BlockNumber) {
        self.running = match self.others.iter().position(|other| other.number == number) {
            Some(place) => self.others.swap_remove(place),
            None => Resident { number, ..Resident::default() },
        };
    }

    /// The time of a block's last barrier, unless it has ended.
    pub fn barrier_of(&self, block: BlockNumber) -> Option<Time> {
        [&self.running].into_iter().chain(&self.others).find(|it| it.number == block).map(|it| it.barrier)
    }

    /// Whether `earlier` comes before what `thread` does next.
    #[inline]
    pub fn precedes(&self, earlier: &Stamp, thread: Thread) -> bool {
        let Resident { number, barrier, threads, .. } = &self.running;
        let known = || threads.get(thread.index()).map(|it| &it.known);
        if let Some(unit) = earlier.kind.unit(earlier.thread) {
            return known().is_some_and(|known| known.has(Key::of(earlier.block, Some(unit)), earlier.time));
        }
        earlier.block == *number && (earlier.thread == thread || earlier.time < *barrier)
            || known().is_some_and(|known| known.covers(earlier.block, earlier.thread, earlier.time))
    }

    /// Whether `earlier` comes before `later`, which is being made. From a thread to an asynchronous unit, that takes a proxy fence too.
    #[inline]
    pub fn orders(&self, earlier: &Stamp, later: &Stamp) -> bool {
        self.precedes(earlier, later.thread)
            && (!later.is_asynchronous() || earlier.is_asynchronous() || self.is_fenced(earlier, later.thread))
    }

    /// What any of the block's threads knows, all now do.
    pub fn barrier(&mut self, everyone: impl Iterator<Item = Thread> + Clone) {
        self.running.barrier = self.tick();
        let mut all = Clock::default();
        self.running.threads.iter().for_each(|thread| all.join(&thread.known, &mut self.budget));
        if !all.is_empty() {
            everyone.for_each(|thread| knowledge(&mut self.running.threads, thread).known = all.clone());
        }
    }

    /// The same, for some lanes of a warp, or for a group.
    pub fn sync(&mut self, lanes: impl Iterator<Item = Thread> + Clone) {
        let (now, mut all, Resident { number, threads, .. }) = (self.tick(), Clock::default(), &mut self.running);
        lanes.clone().for_each(|lane| all.join(&knowledge(threads, lane).known, &mut self.budget));
        lanes.clone().for_each(|lane| all.learn(Key::of(*number, Some(lane)), now));
        lanes.for_each(|lane| knowledge(threads, lane).known = all.clone());
    }

    /// The running block begins its `nth` barrier across the grid, on the word at `address`.
    ///
    /// A block that is slow to leave one barrier finds the word as others have left it at the next. What it would learn there is
    /// luck, and would hide most races between the two. No block is two barriers ahead, so the word has two clocks, used in turn.
    pub fn begin_grid_barrier(&mut self, address: usize, nth: u64) {
        self.running.grid_word = Some((address, address + (nth % 2) as usize));
    }

    pub fn fence(&mut self, thread: Thread, order: Ordering, scope: Scope) {
        let (now, Resident { number, barrier, threads, .. }) = (self.tick(), &mut self.running);
        let Knowledge { known, released, picked_up, .. } = knowledge(threads, thread);
        if order != Release {
            known.join(&mem::take(&mut picked_up.block), &mut self.budget);
            if scope > Scope::Block {
                known.join(&mem::take(&mut picked_up.device), &mut self.budget);
            }
        }
        if order != Acquire {
            released.block = known.clone();
            released.block.learn(Key::of(*number, Some(thread)), now);
            released.block.learn(Key::of(*number, None), *barrier);
            if scope > Scope::Block {
                released.device = released.block.clone();
            }
        }
    }

    /// Passes clocks through the word at `address`.
    #[inline]
    pub fn atomic(&mut self, thread: Thread, address: usize, kind: Kind, scope: Scope) {
        let Resident { threads, words, grid_word, .. } = &mut self.running;
        if threads.is_empty() && self.words.is_empty() {
            return;
        }
        let address = grid_word.filter(|&(word, _)| word == address).map_or(address, |(_, in_turn)| in_turn);
        if let Kind::Store(_) = kind {
            // Unlike an update, a store does not carry on what earlier writes left.
            let all = self.others.iter_mut().map(|other| &mut other.words).chain([&mut *words, &mut self.words]);
            all.filter(|words| !words.is_empty()).for_each(|words| _ = words.remove(&address));
        }
        let Knowledge { released, picked_up, found, .. } = knowledge(threads, thread);
        let mut pass = |words: &mut Words, released: &Clock, picked_up: &mut Clock, found: &mut Clock| {
            if let Some(word) = words.get(&address).filter(|word| !word.is_same(found)) {
                picked_up.join(word, &mut self.budget);
                found.clone_from(word);
            }
            let is_left = kind.writes() && !released.is_empty();
            if is_left {
                words.entry(address).or_default().join(released, &mut self.budget);
            }
            is_left
        };
        pass(words, &released.block, &mut picked_up.block, &mut found.block);
        if scope > Scope::Block {
            self.has_released |= pass(&mut self.words, &released.device, &mut picked_up.device, &mut found.device);
        }
    }

    pub fn tick(&mut self) -> Time {
        self.now.0 += 1;
        self.now
    }
}
