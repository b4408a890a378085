//! rust-cuda's atomic functions over raw pointers. Each is one method of [`Atomic`], in the scope that it names.
//!
//! # Safety
//! Each takes a pointer that [`Atomic::from_ptr`] would.

#![expect(clippy::missing_safety_doc, reason = "the module has the one contract")]

use core::sync::atomic::Ordering;

use super::{Atomic, BlockScope, DeviceScope, Scope, SystemScope, fence};

macro_rules! function {
    ($name:ident, $scope:ident, $number:ty, ($($parameter:tt)*) $(-> $output:ty)?, $ptr:ident.$($call:tt)*) => {pastey::paste! {
        #[doc = concat!("An operation on an `Atomic<", stringify!($number), ">`, in the scope of the ", stringify!($scope), ".")]
        #[inline(always)]
        #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
        pub unsafe fn $name($ptr: *mut $number, $($parameter)*) $(-> $output)? {
            // SAFETY: the contract is the same.
            unsafe { Atomic::<$number, [<$scope:camel Scope>]>::from_ptr($ptr) }.$($call)*
        }
    }};
}

macro_rules! functions {
    ($($scope:ident)*) => {$(
        pastey::paste! {
            #[doc = concat!("A [`fence`] in the scope of the ", stringify!($scope), ".")]
            #[inline(always)]
            pub fn [<$scope _thread_fence>](ordering: Ordering) {
                fence(ordering, Scope::[<$scope:camel>]);
            }
        }
        functions!(@words $scope: u32 32, u64 64);
        functions!(@numbers $scope: u32 u64 i32 i64 f32 f64);
    )*};
    (@words $scope:ident: $($word:ident $bits:literal),*) => {pastey::paste! {$(
        function!([<atomic_load_ $bits _ $scope>], $scope, $word, (ordering: Ordering) -> $word, ptr.load(ordering));
        function!([<atomic_store_ $bits _ $scope>], $scope, $word, (ordering: Ordering, val: $word), ptr.store(val, ordering));
    )*}};
    (@numbers $scope:ident: $($number:ident)*) => {$(
        functions!(@fetch $scope $number: add fetch_add, sub fetch_sub, min fetch_min, max fetch_max);
        functions!(@fetch $scope $number: and fetch_and, or fetch_or, xor fetch_xor, exch swap);
        pastey::paste! {
            function!(
                [<atomic_compare_and_swap_ $number _ $scope>], $scope, $number,
                (current: $number, new: $number, ordering: Ordering) -> $number,
                ptr.compare_exchange(current, new, ordering, Ordering::Relaxed).unwrap_or_else(|found| found)
            );
        }
    )*};
    (@fetch $scope:ident $number:ident: $($operation:ident $method:ident),*) => {pastey::paste! {$(
        function!(
            [<atomic_fetch_ $operation _ $number _ $scope>], $scope, $number,
            (ordering: Ordering, val: $number) -> $number, ptr.$method(val, ordering)
        );
    )*}};
}
functions!(block device system);
