//! A user's own operations, predicates and binnings, for items of several sizes.

#![forbid(unsafe_code)]

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use tidegate_ops_device::arrays::{Binning, Fold, Operation, Predicate};

/// Composes maps of the form `a * x + b`, which do not commute.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Compose;

impl Operation for Compose {
    type Item = [u32; 2];

    fn identity(self) -> [u32; 2] {
        [1, 0]
    }

    fn combine(self, [a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
        [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
    }
}

/// Multiplies matrices of 4 by 4, which are as large as an item can be.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Multiply;

impl Operation for Multiply {
    type Item = [[u32; 4]; 4];

    fn identity(self) -> Self::Item {
        from_fn(|row| from_fn(|column| u32::from(row == column)))
    }

    fn combine(self, a: Self::Item, b: Self::Item) -> Self::Item {
        from_fn(|row| from_fn(|column| (0..4).fold(0, |sum, i| a[row][i].wrapping_mul(b[i][column]).wrapping_add(sum))))
    }
}

/// The polynomial hash of some pixels, in this base.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Hash(pub u64);

impl Fold for Hash {
    type Item = [u8; 3];
    /// The hash, and the base to the power of the length.
    type Total = [u64; 2];
    type Output = u16;

    fn empty(self) -> [u64; 2] {
        [0, 1]
    }

    fn of(self, [red, green, blue]: [u8; 3]) -> [u64; 2] {
        [u32::from_le_bytes([red, green, blue, 1]).into(), self.0]
    }

    fn join(self, earlier: [u64; 2], later: [u64; 2]) -> [u64; 2] {
        [earlier[0].wrapping_mul(later[1]).wrapping_add(later[0]), earlier[1].wrapping_mul(later[1])]
    }

    fn output(self, [hash, _]: [u64; 2]) -> u16 {
        (hash >> 48) as u16
    }
}

tidegate_ops_device::fold_kernels!(Compose, Multiply, Hash);

/// Keeps the points whose first coordinate this is a multiple of, and counts them by their second.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Divides(pub u32);

impl Predicate for Divides {
    type Item = [u32; 3];

    /// It panics at zero, so it shows if it is given anything but the items.
    fn holds(self, [x, ..]: [u32; 3]) -> bool {
        self.0.checked_rem(x).expect("no point has an x of zero") == 0
    }
}

impl Binning for Divides {
    type Item = [u32; 3];

    fn bin(self, point: [u32; 3]) -> Option<usize> {
        self.holds(point).then_some(point[1] as usize)
    }
}

tidegate_ops_device::select_kernel!(Divides);
tidegate_ops_device::histogram_kernel!(Divides);
