//! Reductions, scans, selections, histograms and sorts agree with the standard library.

/// Calls a generic function with each scalar type.
macro_rules! for_each_scalar {
    ($check:ident($setting:expr)) => {
        for_each_scalar!($check($setting), u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64)
    };
    ($check:ident($setting:expr), $($scalar:ident)*) => {{
        use tidegate::{bf16, f16};
        $($check::<$scalar>($setting);)*
        Ok(())
    }};
}

mod folds;
mod histogram;
mod large;
mod numbers;
mod own;
mod schedules;
mod select;
mod sort;
mod uses;
