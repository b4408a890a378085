//! What one `wgmma` computes, from its descriptors as the PTX manual defines them.

use std::sync::LazyLock;

use half::{bf16, f16};

use super::batches::Batches;
use crate::backend::position::Thread;
use crate::float::{f8e4m3, f8e5m2};
use crate::operations::{Descriptor, Format, PANEL_ROW_BYTES, swizzle};

const ROWS: usize = 64;

/// An operand in shared memory.
#[derive(Clone, Copy)]
pub struct Operand {
    pub descriptor: Descriptor,
    /// A left one's rows, or a right one's columns.
    pub breadth: usize,
    /// Whether neighbours in memory are terms of one sum.
    pub is_along_depth: bool,
}

/// One group's. Each thread stores its part of a left operand that is in registers, and the last to arrive multiplies. A thread may store
/// its next part while another has yet to load its sums.
#[derive(Default)]
pub struct Product {
    /// For each term of the sums, a number for each row, or for each column.
    left: Vec<f32>,
    right: Vec<f32>,
    /// Row by row.
    sums: Vec<f32>,
    pub batches: Batches,
}

impl Operand {
    /// Each 16 bytes of it: their address, the index of their first number in a `Product`, and the distance from that to the next.
    fn chunks(self, format: Format) -> impl Iterator<Item = (u32, usize, usize)> {
        let Self { descriptor: Descriptor(bits), breadth, is_along_depth } = self;
        let (start, panel_bytes, depth) =
            (bits % (1 << 14) * 16, (bits >> 16) % (1 << 14) * 16, format.depth() as usize);
        (0..2 * breadth).map(move |number| {
            if is_along_depth {
                let (row, half) = (number / 2, number % 2);
                (
                    swizzle(start + row as u32 * PANEL_ROW_BYTES + 16 * half as u32),
                    half * depth / 2 * breadth + row,
                    breadth,
                )
            } else {
                let (term, first) = (number / (breadth / 8), number % (breadth / 8) * 8);
                let offset = first as u32 / 64 * panel_bytes + term as u32 * PANEL_ROW_BYTES + first as u32 % 64 * 2;
                (swizzle(start + offset), term * breadth + first, 1)
            }
        })
    }

    /// The addresses of its 16-byte chunks.
    pub fn addresses(self, format: Format) -> impl Iterator<Item = u32> {
        self.chunks(format).map(|(address, ..)| address)
    }

    fn decode(self, format: Format, read: &impl Fn(u32) -> [u8; 16], numbers: &mut Vec<f32>) {
        numbers.resize(self.breadth * format.depth() as usize, 0.0);
        for (address, first, step) in self.chunks(format) {
            widen(format, &read(address), |nth, number| numbers[first + nth * step] = number);
        }
    }
}

#[inline(always)]
fn widen(format: Format, bytes: &[u8], mut put: impl FnMut(usize, f32)) {
    type Table = LazyLock<[f32; 256]>;
    static E4M3: Table = Table::new(|| std::array::from_fn(|bits| f8e4m3::from_bits(bits as u8).to_f32()));
    static E5M2: Table = Table::new(|| std::array::from_fn(|bits| f8e5m2::from_bits(bits as u8).to_f32()));
    let halves = bytes.as_chunks().0.iter().enumerate();
    match format {
        Format::Bf16 => halves.for_each(|(nth, &half)| put(nth, crate::Half::widen(bf16::from_le_bytes(half)))),
        Format::F16 => halves.for_each(|(nth, &half)| put(nth, f16::from_le_bytes(half).to_f32())),
        Format::E4m3 | Format::E5m2 => {
            let table = if format == Format::E4m3 { &*E4M3 } else { &*E5M2 };
            bytes.iter().enumerate().for_each(|(nth, &bits)| put(nth, table[usize::from(bits)]));
        }
    }
}

/// The row and the column of the first sum that a thread has.
fn place(thread: Thread) -> (usize, usize) {
    (thread.warp() % 4 * 16 + thread.lane() as usize / 4, thread.lane() as usize % 4 * 2)
}

impl Product {
    pub fn store_left(&mut self, thread: Thread, format: Format, pairs: [u32; 4]) {
        let (row, term) = place(thread);
        self.left.resize(ROWS * 16, 0.0);
        widen(format, bytemuck::bytes_of(&pairs), |nth, number| {
            self.left[(term + nth / 4 * 8 + nth % 2) * ROWS + row + nth / 2 % 2 * 8] = number;
        });
    }

    /// With no `left`, that has been stored.
    pub fn multiply(&mut self, format: Format, left: Option<Operand>, right: Operand, read: impl Fn(u32) -> [u8; 16]) {
        if let Some(left) = left {
            left.decode(format, &read, &mut self.left);
        }
        right.decode(format, &read, &mut self.right);
        self.sums.resize(ROWS * right.breadth, 0.0);
        for (row, sums) in self.sums.chunks_exact_mut(right.breadth).enumerate() {
            // So many sums stay in the host's registers.
            for (part, sums) in sums.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                let mut running = [0.0; 16];
                for (lefts, rights) in self.left.chunks_exact(ROWS).zip(self.right.chunks_exact(right.breadth)) {
                    let (factor, rights) = (lefts[row], &rights.as_chunks::<16>().0[part]);
                    running.iter_mut().zip(rights).for_each(|(sum, right)| *sum += factor * right);
                }
                *sums = running;
            }
        }
    }

    /// Gives a thread its sums, or `adds` them to those that it has.
    pub fn load(&self, thread: Thread, own: &mut [f32], adds: bool) {
        let ((row, column), columns) = (place(thread), 2 * own.len());
        for (index, pair) in own.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let new = &self.sums[(row + index % 2 * 8) * columns + column + index / 2 * 8..][..2];
            *pair = if adds { [pair[0] + new[0], pair[1] + new[1]] } else { [new[0], new[1]] };
        }
    }
}
