//! How blocks and threads are numbered, and which is running.

use std::cell::Cell;

use super::report::KernelThread;

/// A launch's grid and its blocks.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

/// A block's number in the grid, with x varying fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockNumber(pub u32);

/// A thread's number in its block, with x varying fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Thread(pub u16);

impl Thread {
    /// Those of a block that has `count`.
    pub fn all(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count as u16).map(Self)
    }

    pub fn in_running_block(self) -> KernelThread {
        KernelThread { block: block_idx(), thread: unfold(self.0.into(), block_dim()) }
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn warp(self) -> usize {
        self.index() / 32
    }

    pub fn lane(self) -> u32 {
        u32::from(self.0 % 32)
    }

    pub fn group(self) -> usize {
        self.index() / 128
    }

    /// The `nth` thread of this group.
    pub fn in_group(self, nth: u16) -> Self {
        Self(self.0 / 128 * 128 + nth)
    }

    pub fn group_members(self) -> impl Iterator<Item = Self> + Clone {
        (0..128).map(move |nth| self.in_group(nth))
    }

    /// The thread in another lane of this warp.
    pub fn beside(self, lane: u32) -> Self {
        Self(self.0 / 32 * 32 + lane as u16)
    }

    /// The threads of this warp whose bits are set, lowest first.
    pub fn lanes(self, mask: u32) -> impl Iterator<Item = Self> + Clone {
        let rest = std::iter::successors(Some(mask), |mask| Some(mask & mask.wrapping_sub(1)));
        rest.take_while(|&mask| mask != 0).map(move |mask| self.beside(mask.trailing_zeros()))
    }
}

impl Shape {
    pub fn block_threads(self) -> usize {
        self.block.iter().product::<u32>() as usize
    }

    /// There are under 2³².
    pub fn blocks(self) -> u32 {
        self.grid.iter().product()
    }

    pub fn block_position(self, block: BlockNumber) -> [u32; 3] {
        unfold(block.0, self.grid)
    }

    /// That of each thread of a block, in the order of their numbers.
    pub fn thread_positions(self) -> impl Iterator<Item = [u32; 3]> {
        let [width, height, depth] = self.block;
        (0..depth).flat_map(move |z| (0..height).flat_map(move |y| (0..width).map(move |x| [x, y, z])))
    }

    pub fn identify(self, block: BlockNumber, thread: Thread) -> KernelThread {
        KernelThread { block: self.block_position(block), thread: unfold(thread.0.into(), self.block) }
    }
}

fn unfold(number: u32, [width, height, _]: [u32; 3]) -> [u32; 3] {
    [number % width, number / width % height, number / width / height]
}

thread_local! {
    static SHAPE: Cell<Shape> = const { Cell::new(Shape { grid: [1; 3], block: [1; 3] }) };
    pub static BLOCK: Cell<[u32; 3]> = const { Cell::new([0; 3]) };
    pub static THREAD: Cell<[u32; 3]> = const { Cell::new([0; 3]) };
}

#[inline]
pub fn thread_idx() -> [u32; 3] {
    THREAD.get()
}

#[inline]
pub fn block_idx() -> [u32; 3] {
    BLOCK.get()
}

#[inline]
pub fn block_dim() -> [u32; 3] {
    SHAPE.get().block
}

#[inline]
pub fn grid_dim() -> [u32; 3] {
    SHAPE.get().grid
}

#[inline]
pub fn lane() -> u32 {
    crate::thread::index_in_block() as u32 % 32
}

pub fn running() -> KernelThread {
    KernelThread { block: block_idx(), thread: thread_idx() }
}

/// Runs `launch` with `shape` as this real thread's, and then puts back what was there.
pub fn within<R>(shape: Shape, launch: impl FnOnce() -> R) -> R {
    let outside = (SHAPE.replace(shape), BLOCK.get(), THREAD.get());
    let result = launch();
    SHAPE.set(outside.0);
    BLOCK.set(outside.1);
    THREAD.set(outside.2);
    result
}
