//! Arrays of every scalar, and what the standard library makes of those.

use std::cmp::Ordering;
use std::fmt::Debug;

use fastrand::Rng;
use proptest::prelude::*;
use tidegate::{Pod, Readable, Result, Scalar, Stream, bf16, f16};
use tidegate_ops::Direction;

pub trait Number: Scalar + Debug {
    /// The integer that it is, unless it is a float.
    fn integer(self) -> Option<i128>;
    fn to_f64(self) -> f64;
    /// An integer wraps.
    fn of(number: i128) -> Self;
    fn compare(&self, other: &Self) -> Ordering;
}

macro_rules! numbers {
    ($($integer:ty)*; $($float:ty: $of:expr),*) => {
        $(impl Number for $integer {
            fn integer(self) -> Option<i128> {
                Some(self.into())
            }
            fn to_f64(self) -> f64 {
                self as f64
            }
            fn of(number: i128) -> Self {
                number as Self
            }
            fn compare(&self, other: &Self) -> Ordering {
                self.cmp(other)
            }
        })*
        $(impl Number for $float {
            fn integer(self) -> Option<i128> {
                None
            }
            fn to_f64(self) -> f64 {
                self.into()
            }
            fn of(number: i128) -> Self {
                $of(number as f32)
            }
            fn compare(&self, other: &Self) -> Ordering {
                self.total_cmp(other)
            }
        })*
    };
}
numbers!(u8 i8 u16 i16 u32 i32 u64 i64; f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);

/// How to make an array.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub len: usize,
    /// How many different items it has at most.
    pub distinct: usize,
    pub seed: u64,
}

impl Array {
    /// Its length is tiny, or at the edge of some kernel's tile, or any up to a few tiles. On a GPU it can be hundreds of tiles.
    pub fn any(is_simulated: bool) -> impl Strategy<Value = Self> {
        let edge = (prop::sample::select(&[160, 1280, 2304, 4608, 8192, 9216][..]), 0..3usize)
            .prop_map(|(tile, over)| tile + over - 1);
        let long = 0..if is_simulated { 30_000usize } else { 2_000_000 };
        let len = prop_oneof![1 => 0..40usize, 3 => edge, 3 => 0..30_000usize, 1 => long];
        (len, prop_oneof![1 => Just(1), 2 => 2..300usize, 3 => Just(1 << 20)], any::<u64>())
            .prop_map(|(len, distinct, seed)| Self { len, distinct, seed })
    }

    /// Items of any bits. Among few distinct ones are the zeros, the extremes and the NaNs of either sign.
    pub fn items<T: Pod>(self) -> Vec<T> {
        let (mut random, mut distinct) = (Rng::with_seed(self.seed), vec![T::zeroed(); self.distinct.min(self.len)]);
        for item in &mut distinct {
            let bytes = bytemuck::bytes_of_mut(item);
            random.fill(bytes);
            if random.u8(..8) == 0 {
                bytes.fill(random.choice([0, 0xff]).unwrap());
                *bytes.last_mut().unwrap() ^= random.choice([0, 0x80]).unwrap();
            }
        }
        (0..self.len).map(|_| *random.choice(&distinct).unwrap()).collect()
    }

    /// Whole numbers from -100 to 100, of which any sum is exact in `f32`.
    pub fn small<T: Number>(self) -> Vec<T> {
        let mut random = Rng::with_seed(self.seed);
        (0..self.len).map(|_| T::of(random.i128(-100..=100))).collect()
    }

    /// A number for each item, in runs that are about `distinct` long. A number can come back.
    pub fn segments(self) -> Vec<u32> {
        let (mut random, mut number) = (Rng::with_seed(!self.seed), self.seed as u32 % 2);
        let next = |_| {
            number = (number + u32::from(random.usize(..self.distinct) == 0)) % 3;
            number
        };
        (0..self.len).map(next).collect()
    }
}

pub fn direction() -> impl Strategy<Value = Direction> {
    prop_oneof![Just(Direction::Ascending), Just(Direction::Descending)]
}

/// The indices of `items` in the order of a stable sort.
pub fn sorted_indices<T: Number>(items: &[T], direction: Direction) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..items.len());
    indices.sort_by(|&a, &b| {
        if direction == Direction::Ascending { items[a].compare(&items[b]) } else { items[b].compare(&items[a]) }
    });
    indices
}

/// Compares bits, and names the first that differ.
#[track_caller]
pub fn assert_holds<T: Pod + Debug>(
    stream: &Stream,
    buffer: &impl Readable<T>,
    expected: impl IntoIterator<Item = T>,
) -> Result<()> {
    let (found, expected) = (stream.download(buffer)?, Vec::from_iter(expected));
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        assert!(
            bytemuck::bytes_of(found) == bytemuck::bytes_of(expected),
            "element {index} is {found:?}, and not {expected:?}"
        );
    }
    Ok(())
}

/// The inclusive and the exclusive scan, one item after another.
pub fn scans<T: Copy>(items: &[T], segments: Option<&[u32]>, identity: T, combine: impl Fn(T, T) -> T) -> [Vec<T>; 2] {
    let mut total = identity;
    let step = |(i, &item): (usize, &T)| {
        let before =
            if segments.is_some_and(|segments| i > 0 && segments[i] != segments[i - 1]) { identity } else { total };
        total = combine(before, item);
        (total, before)
    };
    items.iter().enumerate().map(step).unzip::<_, _, Vec<_>, Vec<_>>().into()
}
