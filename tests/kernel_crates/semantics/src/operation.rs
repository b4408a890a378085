//! Tables of operations, each of which is one expression that the host evaluates, and that a kernel does.

use tidegate_device::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Signed(u32),
    Unsigned(u32),
    F32,
    F64,
    F16,
    Bf16,
    None,
}

pub trait Value: Copy {
    const KIND: Kind;
    fn unpack(bits: u128) -> Self;
    fn pack(self) -> u128;
}

macro_rules! values {
    ($($type:ty: $kind:expr, $unpack:expr, $pack:expr;)*) => {$(
        impl Value for $type {
            const KIND: Kind = $kind;
            fn unpack(bits: u128) -> Self { $unpack(bits) }
            fn pack(self) -> u128 { $pack(self) }
        }
    )*};
    ($kind:ident: $($type:ty)*) => { values!($($type: Kind::$kind(<$type>::BITS), |x| x as $type, |x| x as u128;)*); };
}
values!(Signed: i8 i16 i32 i64 i128);
values!(Unsigned: u8 u16 u32 u64 u128);
values! {
    (): Kind::None, |_| (), |_| 0;
    bool: Kind::Unsigned(1), |x| x & 1 == 1, |x| x as u128;
    f32: Kind::F32, |x| f32::from_bits(x as u32), |x: f32| x.to_bits() as u128;
    f64: Kind::F64, |x| f64::from_bits(x as u64), |x: f64| x.to_bits() as u128;
    f16: Kind::F16, |x| f16::from_bits(x as u16), |x: f16| x.to_bits() as u128;
    bf16: Kind::Bf16, |x| bf16::from_bits(x as u16), |x: bf16| x.to_bits() as u128;
}

#[derive(Debug)]
pub struct Operation {
    pub name: &'static str,
    pub kinds: [Kind; 3],
    /// How many units in the last place its result may be off.
    pub tolerance: u128,
    pub on_host: fn(u128, u128) -> u128,
}

/// A module with a table `ALL` and a kernel, which does the operation of one number to every pair.
macro_rules! group {
    ($group:ident, $a:ident, $b:ident; $(($A:ty, $B:ty) -> $Out:ty $(, within $ulp:literal)? = $body:expr;)*) => {
        #[allow(unused_variables, unused_assignments)]
        pub mod $group {
            use super::*;
            use crate::operation::*;

            #[cfg(not(target_arch = "nvptx64"))]
            pub const ALL: &[Operation] = &[$(Operation {
                name: concat!(stringify!($A), ": ", stringify!($body)),
                kinds: [<$A>::KIND, <$B>::KIND, <$Out>::KIND],
                tolerance: 0 $(+ $ulp)?,
                on_host: |a, b| { let ($a, $b) = (<$A>::unpack(a), <$B>::unpack(b)); <$Out>::pack($body) },
            }),*];

            #[kernel(max_threads = 64)]
            pub fn $group(which: u32, pairs: &[[u128; 2]], out: PerThread<u128>) {
                let Some((i, out)) = out.mine() else { return };
                let ([a, b], mut number) = (pairs[i], 0);
                $(
                    if which == number {
                        // The driver takes many times longer to compile them all as one function.
                        #[inline(never)]
                        fn operation(a: u128, b: u128) -> u128 {
                            let ($a, $b) = (<$A>::unpack(a), <$B>::unpack(b));
                            <$Out>::pack($body)
                        }
                        *out = operation(a, b);
                        return;
                    }
                    number += 1;
                )*
            }
        }
    };
}
