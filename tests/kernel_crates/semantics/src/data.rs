//! Enums, slices and text; calls through pointers; the heap; and panics.

use tidegate_device::prelude::*;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Shape {
    Dot,
    Line(u8),
    Square(u16, i64),
    Named(char, Option<bool>),
}

#[inline(never)]
fn shape(a: u64, b: u64) -> Option<Shape> {
    Some(match a % 5 {
        0 => Shape::Dot,
        1 => Shape::Line(b as u8),
        2 => Shape::Square(a as u16, b as i64),
        3 => Shape::Named(char::from_u32(b as u32 % 0x11_1000)?, (b % 3 > 0).then_some(b % 2 == 0)),
        _ => return None,
    })
}

#[inline(never)]
fn area(shape: Option<Shape>) -> u64 {
    match shape {
        None => 1,
        Some(Shape::Dot) => 2,
        Some(Shape::Line(x)) => x.into(),
        Some(Shape::Square(x, y)) => u64::from(x) ^ y as u64,
        Some(Shape::Named(x, y)) => x as u64 * 4 + y.map_or(2, u64::from),
    }
}

fn bytes(a: u64, b: u64) -> [u8; 16] {
    (u128::from(a) << 64 | u128::from(b)).to_le_bytes()
}

fn changed(a: u64, b: u64, change: impl Fn(&mut [u8; 16])) -> u128 {
    let mut all = bytes(a, b);
    change(&mut all);
    u128::from_le_bytes(all)
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Packed(u8, u64, u16);

#[inline(never)]
fn packed(from: &[Packed; 2], which: usize) -> Packed {
    from[which]
}

static TABLE: [(&str, u16); 3] = [("zero", 7), ("één", 11), ("", 13)];

/// A static with a pointer that is not aligned.
#[repr(C, packed)]
struct Link(u8, &'static [u16; 5]);

impl Link {
    fn walk(&self, steps: u64) -> u64 {
        u64::from(self.0) + u64::from({ self.1 }[steps as usize])
    }
}

static RING: [Link; 2] = [Link(1, &[2, 3, 5, 7, 11]), Link(9, &[13, 17, 19, 23, 29])];

group! { data, a, b;
    (u64, u64) -> u64 = area(shape(a, b));
    (u64, u64) -> i8 = shape(a, b).partial_cmp(&shape(b, a)).map_or(9, |it| it as i8);
    (u64, u64) -> u128 = changed(a, b, |x| x.sort_unstable());
    (u64, u64) -> u128 = changed(a, b, |x| x[..b as usize % 17].sort());
    (u64, u64) -> u128 = changed(a, b, |x| x.sort_by_key(|&x| x ^ a as u8));
    (u64, u64) -> u8 = core::hint::black_box(&bytes(a, b))[((a as usize & 3) + 4) ^ 4];
    (u64, u64) -> u8 = core::hint::black_box(&bytes(a, b))[8 - usize::from(a >= b)] ^ bytes(b, a)[8 - usize::from(a < b)];
    (u64, u64) -> u128 = changed(a, b, |x| x[..a as usize % 17].reverse());
    (u64, u64) -> u128 = changed(a, b, |x| x.rotate_left(a as usize % 17));
    (u64, u64) -> u128 = changed(a, b, |x| x.copy_within(a as usize % 8..8, b as usize % 8));
    (u64, u64) -> u128 = changed(a, b, |x| x[a as usize % 17..].fill(b as u8));
    (u64, u64) -> i8 = bytes(a, b)[..a as usize % 17].cmp(&bytes(b, a)[..b as usize % 17]) as i8;
    (u64, u64) -> bool = bytes(a, b)[..a as usize % 17] == bytes(b, a)[..a as usize % 17];
    (u64, u64) -> bool = bytes(a, b).contains(&(a as u8 ^ 1));
    (u64, u64) -> u32 = bytes(a, b).windows(3).step_by(2).map(|x| u32::from(x[0] ^ x[2])).rev().sum();
    (u64, u64) -> u32 = [1u64, 7, 255, 1 << 31, 1 << 63].binary_search(&a).unwrap_or_else(|at| at + 100) as u32;
    (u64, u64) -> u32 = core::str::from_utf8(&bytes(a, b)).map_or_else(|it| it.valid_up_to() + 100, |it| it.chars().count()) as u32;
    (u64, u64) -> u64 = u64::from_le_bytes(bytes(a, b)[a as usize % 9..][..8].try_into().unwrap());
    (u64, u64) -> u64 = packed(&[Packed(1, a, 2), Packed(3, b, 4)], a as usize % 2).1;
    (u64, ()) -> u32 = TABLE[a as usize % 3].0.chars().map(u32::from).sum::<u32>() + u32::from(TABLE[a as usize % 3].1);
    (u32, ()) -> u32 = char::from_u32(a % 0x3000).map_or(0, |x| x.to_uppercase().map(u32::from).sum::<u32>() + u32::from(x.is_alphabetic()));
    (f64, ()) -> u128 = core::time::Duration::try_from_secs_f64(a).map_or(77, |it| it.as_nanos());
    (u64, u64) -> u64 = RING[a as usize % 2].walk(b % 5);
    (u64, u64) -> u32 = ((a % 1000) as u32..(b % 1000) as u32).filter(|x| x % 3 == 0).sum();
}

trait Speak {
    fn speak(&self, x: u64, small: i8, flag: bool) -> (u8, u128);
}
impl Speak for u8 {
    fn speak(&self, x: u64, small: i8, flag: bool) -> (u8, u128) {
        (*self ^ u8::from(flag), (i128::from(x) * i128::from(small)) as u128)
    }
}
impl Speak for [u64; 3] {
    fn speak(&self, x: u64, small: i8, _: bool) -> (u8, u128) {
        (small as u8, u128::from(self[x as usize % 3]) << 60)
    }
}

#[inline(never)]
fn ask(who: &dyn Speak, x: u64) -> u128 {
    let (small, large) = who.speak(x, x as i8, x % 3 == 0);
    large ^ u128::from(small)
}

static FUNCTIONS: [fn(i16, i16) -> i16; 3] = [i16::wrapping_add, i16::wrapping_mul, i16::min];

group! { indirect, a, b;
    (u64, u64) -> u128 = ask(*[&(b as u8) as &dyn Speak, &[a, b, 3]].get(a as usize % 2).unwrap(), b);
    (i16, i16) -> i32 = FUNCTIONS[a as usize % 3](a, b).into();
    (u64, u64) -> u64 = [&(|x| x ^ a) as &dyn Fn(u64) -> u64, &|x| x / (b | 1)][b as usize % 2](a);
}

group! { heap, a, b;
    (u8, u64) -> u64 = (0..a % 40).map(|x| b ^ u64::from(x)).collect::<Vec<_>>().iter().rev().fold(0, |x, y| x.rotate_left(3) ^ y);
    (u64, u64) -> u128 = ask(&*if a % 2 == 0 { Box::new(b as u8) as Box<dyn Speak> } else { Box::new([a, b, 1]) }, b);
    (u64, u64) -> u32 = bytes(a, b).into_iter().collect::<alloc::collections::BTreeSet<_>>().len() as u32;
    (i64, ()) -> i64 = a.to_string().parse().unwrap_or(77);
    (f32, ()) -> f32 = format!("{a:e}").parse().unwrap_or(77.0);
}

// Each of these panics for the pair (MIN, -1) or (7, 0), in any profile.
group! { panics, a, b;
    (i32, i32) -> i32 = a.strict_add(b);
    (i32, i32) -> i32 = if b == 0 { 0 } else { a / b };
    (i32, i32) -> i32 = if b == 0 { a % b } else { 0 };
    (i32, i32) -> i32 = [1, 2, 3][a as usize];
    (i32, i32) -> u32 = [1, 2, 3][1..(b + 1) as usize].len() as u32;
    (i32, i32) -> u32 = u32::try_from(b).unwrap();
    (i32, i32) -> f32 = 1.0f32.clamp(a as f32, b as f32);
    (i32, i32) -> u32 = Vec::<u8>::with_capacity(b as usize).capacity() as u32;
}
