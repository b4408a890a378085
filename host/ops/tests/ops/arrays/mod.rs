//! Reductions, scans, selections, histograms and sorts agree with the standard library.

/// Calls a generic function with each scalar type, and a setting and a deadline for each.
macro_rules! for_each_scalar {
    ($check:ident) => {
        for_each_scalar!($check, u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64)
    };
    ($check:ident, $($scalar:ident)*) => {{
        use tidegate::{bf16, f16};
        $($crate::setting::in_one_form(|setting| {
            $check::<$scalar>(setting);
            Ok(())
        });)*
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
