//! The barrier across the grid.

use tidegate_device::overlap;
use tidegate_device::prelude::*;

/// Moves each element `by` places towards the start, in each of `rounds`. There is a thread for each element.
#[kernel]
pub fn rotate(x: &[Cell<u32>], by: usize, rounds: u32) {
    rotate_in_place(x, by, rounds);
}

/// The same, in a kernel that can overlap.
#[kernel]
pub fn rotate_late(x: Late<&[Cell<u32>]>, by: usize, rounds: u32) {
    overlap::let_next_begin();
    rotate_in_place(x.open(overlap::wait_for_earlier()), by, rounds);
}

fn rotate_in_place(x: &[Cell<u32>], by: usize, rounds: u32) {
    let me = thread::global_index();
    for _ in 0..rounds {
        let theirs = x.get(me).map(|_| x[(me + by) % x.len()].get());
        thread::sync_grid();
        theirs.inspect(|&theirs| x[me].set(theirs));
        thread::sync_grid();
    }
}

/// Adds one to each element, in a kernel that can overlap and has no barrier.
#[kernel]
pub fn add_one_late(x: Late<&[Cell<u32>]>) {
    overlap::let_next_begin();
    x.open(overlap::wait_for_earlier())[thread::global_index()].update(|x| x + 1);
}

/// Each thread counts itself in each round, and finds that all have. Nothing lies between the barriers that end a round.
#[kernel]
pub fn count_in_step(count: &Atomic<u32>, rounds: u32) {
    for round in 1..=rounds {
        count.fetch_add(1, Ordering::Relaxed);
        thread::sync_grid();
        assert!(count.load(Ordering::Relaxed) == round * thread::global_count() as u32);
        thread::sync_grid();
        thread::sync_grid();
    }
}
