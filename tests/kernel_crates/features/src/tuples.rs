//! Tuples in shuffles, and what a thread can learn of a whole output.

use tidegate_device::prelude::*;

/// The fields of tuples that have been through each shuffle, and then the greatest element of the warp and its lane.
#[kernel]
pub fn shuffle_tuples(x: &[u64], out: PerThread<[u64; 13]>) {
    let ((i, out), lanes, lane) = (out.mine().unwrap(), Lanes::present(), lane_id());
    let (a, b) = lanes.shuffle((x[i], lane), 5);
    let (c, d, e) = lanes.shuffle_up((lane as u8, x[i], lane as f32), 3);
    let (f, g, h, [j]) = lanes.shuffle_xor((lane as u16, x[i], lane as u8, [x[i]]), 1);
    let (k, l) = lanes.shuffle_down::<(u32, u64), _>((lane, x[i]), 0);
    let (greatest, place) = lanes.reduce((x[i], lane), Ord::max);
    *out = [a, b.into(), c.into(), d, e as u64, f.into(), g, h.into(), j, k.into(), l, greatest, place.into()];
}

/// The first thread gives each output's length and whether it is empty, after it has taken from both, and the sum of the cells.
#[kernel]
pub fn lengths(
    mut single: PerThread<u8>,
    mut chunks: PerThreadChunks<u8, 4>,
    cells: &[Cell<u32>],
    out: &Cell<[usize; 5]>,
) {
    _ = (single.next(), chunks.next());
    if thread::first() {
        let sum: u32 = cells.iter().map(Cell::get).sum();
        out.set([single.len(), single.is_empty().into(), chunks.len(), chunks.is_empty().into(), sum as usize]);
    }
}
