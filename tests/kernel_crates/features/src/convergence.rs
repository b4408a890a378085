//! Shapes of code in which a compiler is tempted to copy a barrier or a warp operation into two branches. Each has one
//! such operation, which its PTX must have just once. All set `out[i]` to `x[i ^ 1]` if `i` is odd.

use tidegate_device::prelude::*;

macro_rules! shapes {
    ($($(#[$doc:meta])* $name:ident: $meet:expr;)*) => {$(
        $(#[$doc])*
        #[kernel]
        pub fn $name(x: &[u32], out: &[Cell<u32>]) {
            let (exchange, me) = (shared![u32; 64], thread::index_in_block());
            let is_even = me % 2 == 0;
            if is_even {
                exchange[me].set(x[me]);
            }
            $meet;
            if !is_even {
                out[me].set(exchange[me - 1].get());
            }
        }
    )*};
}

shapes! {
    /// The same test on both sides of a barrier.
    barrier: thread::sync_threads();
    /// The same, with the barrier behind a real call.
    called_barrier: far_barrier();
    /// The same, with a barrier that counts.
    counting_barrier: thread::sync_threads_count(1);
    /// The same, with a warp's sync.
    warp_sync: Lanes::ALL.sync();
}

#[inline(never)]
fn far_barrier() {
    thread::sync_threads();
}

/// A shuffle whose value and whose result both hang on one test.
#[kernel]
pub fn shuffle(x: &[u32], out: &[Cell<u32>]) {
    let me = thread::index_in_block();
    let mine = me.is_multiple_of(2).then(|| x[me]);
    let theirs = Lanes::ALL.shuffle_xor(mine.unwrap_or(0), 1);
    if mine.is_none() {
        out[me].set(theirs);
    }
}

/// A call that has a barrier, with an argument that a test makes constant.
#[kernel]
pub fn barrier_with_argument(x: &[u32], out: &[Cell<u32>]) {
    let (exchange, me) = (shared![u32; 64], thread::index_in_block());
    let mine = if me % 2 == 0 { exchange.get(me).inspect(|_| out[me].set(0)) } else { None };
    far_barrier_after_setting(mine, x.first().map_or(0, |first| first + me as u32));
    if mine.is_none() {
        out[me].set(exchange[me - 1].get());
    }
}

#[inline(never)]
fn far_barrier_after_setting(cell: Option<&Cell<u32>>, value: u32) {
    cell.inspect(|cell| cell.set(value));
    thread::sync_threads();
}

/// A barrier in a loop, with a test that the loop does not change.
#[kernel]
pub fn barrier_in_loop(x: &[u32], out: &[Cell<u32>]) {
    let (exchange, me) = (shared![u32; 64], thread::index_in_block());
    for (round, x) in x.chunks(64).enumerate() {
        if me % 2 == 0 {
            exchange[me + round % 2].set(x[me]);
        }
        thread::sync_threads();
        if me % 2 == 1 {
            out[me].set(exchange[me - 1 + round % 2].get());
        }
    }
}
