//! Which blocks are resident, and which of them runs next.
//!
//! Blocks become resident in rising order, as on a card, whenever there is room. The seed then picks among them.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::slice;

use super::habits::Habit;
use super::launch::{Launch, Run};
use super::position::{BLOCK, BlockNumber, Shape};
use super::progress::Tally;
use super::shared::SharedMemory;
use super::together::Meetings;
use super::turns::Turns;

/// What a multiprocessor of a data-centre card holds.
const MOST_THREADS: usize = 2048;
const MOST_BLOCKS: usize = 32;

/// When all blocks spin, the longest to do so mostly goes on alone, since the rest may wait for it. Once in this many times, all do.
const WAKING_ALL: u8 = 16;

/// All that a block has once it has begun. A later block takes it over.
pub struct Block {
    pub number: Cell<BlockNumber>,
    pub turns: Turns,
    pub meetings: RefCell<Meetings>,
    pub shared: RefCell<SharedMemory>,
    pub steps: Cell<Tally>,
}

pub struct Grid<'a> {
    residents: Vec<Resident<'a>>,
    /// Those of which every thread that can run has spun, longest first. They go on when no other can.
    spinning: VecDeque<BlockNumber>,
    /// How many of those have gone on since time last passed.
    woken: usize,
    /// The blocks that have yet to become resident.
    pending: Range<u32>,
    /// How many can be resident, and how many are for now. Each may need a stack for every thread, so another multiprocessor
    /// is used only when the blocks so far get nowhere.
    capacity: usize,
    in_use: usize,
    /// What ended blocks have left. A launch whose blocks never give way needs only one.
    spare: Vec<&'a Block>,
    unused: slice::Iter<'a, OnceCell<Block>>,
}

struct Resident<'a> {
    number: BlockNumber,
    speed: u32,
    is_spinning: bool,
    /// Once it has begun.
    state: Option<&'a Block>,
}

/// Why a block's turn has ended.
pub enum Pause {
    GaveWay,
    Spins,
    Ended,
}

impl Block {
    fn new(shape: Shape) -> Self {
        let (number, shared, steps) = Default::default();
        Self { number, turns: Turns::new(shape), meetings: RefCell::new(Meetings::new(shape)), shared, steps }
    }
}

/// Threads are resident by whole warps.
fn per_multiprocessor(shape: Shape) -> usize {
    (MOST_THREADS / shape.block_threads().next_multiple_of(32)).min(MOST_BLOCKS)
}

impl<'a> Grid<'a> {
    /// A place for each block that can be resident.
    pub fn places(launch: &Launch<'_>, shape: Shape) -> Vec<OnceCell<Block>> {
        let count = (per_multiprocessor(shape) * launch.multiprocessors as usize).min(shape.blocks() as usize);
        std::iter::repeat_with(OnceCell::new).take(count.max(1)).collect()
    }

    /// Also returns the state that the first block to run will have.
    pub fn new(places: &'a [OnceCell<Block>], shape: Shape) -> (Self, &'a Block) {
        let first = places[0].get_or_init(|| Block::new(shape));
        let (pending, capacity) = (0..shape.blocks(), places.len());
        let ((residents, spinning), in_use) = (Default::default(), per_multiprocessor(shape).min(capacity));
        (
            Self {
                residents,
                spinning,
                woken: 0,
                pending,
                capacity,
                in_use,
                spare: vec![first],
                unused: places[1..].iter(),
            },
            first,
        )
    }

    /// How many blocks are resident, and how many have yet to be.
    pub fn census(&self) -> (usize, usize) {
        (self.residents.len(), self.pending.len())
    }
}

impl Run<'_> {
    /// Runs every block to its end.
    pub fn run_grid(&self) {
        let mut last = None;
        while let Some(place) = self.pick_block(last) {
            let number = self.grid.borrow().residents[place].number;
            if last != Some(number) {
                last.inspect(|_| self.leave_block());
                self.enter_block(place);
            }
            last = Some(number);
            match self.run_block() {
                Pause::GaveWay => {}
                Pause::Spins => {
                    let mut grid = self.grid.borrow_mut();
                    grid.residents[place].is_spinning = true;
                    grid.spinning.push_back(number);
                }
                Pause::Ended => {
                    self.end_block(place);
                    last = None;
                }
            }
        }
    }

    /// Gives its place among the residents, or `None` when all have ended. `last` has just given way.
    fn pick_block(&self, last: Option<BlockNumber>) -> Option<usize> {
        let (Grid { residents, spinning, woken, pending, capacity, in_use, .. }, random) =
            (&mut *self.grid.borrow_mut(), &mut self.random.borrow_mut());
        for number in pending.take(*in_use - residents.len()).map(BlockNumber) {
            residents.push(Resident { number, speed: self.habit.speed(random), is_spinning: false, state: None });
        }
        if !residents.is_empty() && spinning.len() == residents.len() {
            let count = if random.u8(..WAKING_ALL) == 0 { spinning.len() } else { 1 };
            for number in spinning.drain(..count) {
                residents.iter_mut().filter(|resident| resident.number == number).for_each(|it| it.is_spinning = false);
            }
            *woken += count;
            if *woken >= residents.len() {
                *woken = 0;
                if self.progress.pass_time(self.launch.unhurried_steps) {
                    *in_use = (*in_use + per_multiprocessor(self.shape)).min(*capacity);
                }
            }
        }
        let passed = last.filter(|_| self.habit == Habit::Lockstep && residents.len() - spinning.len() > 1);
        let speeds = residents.iter().map(|it| if it.is_spinning || Some(it.number) == passed { 0 } else { it.speed });
        let mut lot = random.u32(..speeds.clone().sum::<u32>().max(1));
        speeds.into_iter().position(|speed| lot.checked_sub(speed).map(|rest| lot = rest).is_none())
    }

    fn enter_block(&self, place: usize) {
        let Grid { residents, spare, unused, .. } = &mut *self.grid.borrow_mut();
        let Resident { number, state, .. } = &mut residents[place];
        let is_new = state.is_none();
        let block = *state.get_or_insert_with(|| {
            let new = || unused.next().expect("there is one for each resident").get_or_init(|| Block::new(self.shape));
            spare.pop().unwrap_or_else(new)
        });
        self.block.set(block);
        if is_new {
            block.number.set(*number);
            block.steps.take();
            self.begin_threads();
        }
        BLOCK.set(self.shape.block_position(*number));
        self.checker.borrow_mut().enter_block(*number);
        self.progress.enter_block(block.steps.get(), self.launch.step_limit);
        block.shared.borrow().enter_block(self);
    }

    /// For a block that will go on later.
    fn leave_block(&self) {
        self.block().steps.set(self.progress.leave_block());
        self.block().shared.borrow_mut().leave_block(self);
        self.checker.borrow_mut().leave_block();
    }

    fn end_block(&self, place: usize) {
        self.check(self.block().shared.borrow().check_end(self, None));
        self.check(self.checker.borrow_mut().end_block());
        self.block().shared.borrow_mut().end_block();
        let Grid { residents, spare, .. } = &mut *self.grid.borrow_mut();
        spare.extend(residents.swap_remove(place).state);
    }
}
