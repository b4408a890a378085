//! Attention, over keys that are plain or paged. `tidegate-ops-device` explains the parameters.

use tidegate_device::prelude::*;
use tidegate_device::tile::{Factor, PagedMap, TensorMap, TensorMapMut};
use tidegate_device::{overlap, pipeline};
use tidegate_ops_device::attention::{Keys, PagedKeys, PlainKeys, Queries, Schedule, attend};

/// Calls a macro with the instances of both kernels. Those with one group are the only ones before Hopper.
#[macro_export]
macro_rules! with_attention_instances {
    ($then:ident) => {
        $crate::with_attention_instances!(@ $then bf16 f16);
    };
    (@ $then:ident $($half:ident)*) => {
        $then! { $($half: [1, 64, 64, 64; 1, 64, 64, 128; 2, 128, 128, 64; 3, 192, 128, 64; 2, 128, 128, 128;])* }
    };
}

macro_rules! define {
    ($($half:ty: [$($groups:tt, $queries:tt, $keys:tt, $head:tt;)*])*) => {
        /// For keys that are laid out as the queries are.
        #[kernel(instances($($(<$half, $groups, $queries, $keys, $head>),*),*))]
        pub fn plain<T: Half + Factor, const GROUPS: u32, const QUERIES: u32, const KEYS: u32, const HEAD: u32>(
            schedule: Schedule,
            queries: Late<TensorMap<T>>,
            starts: Late<&[u32]>,
            out: Late<TensorMapMut<T>>,
            log_sums: Late<&[Cell<f32>]>,
            keys: Late<TensorMap<T>>,
            values: Late<TensorMap<T>>,
            key_starts: Late<&[u32]>,
        ) {
            keys.prefetch();
            values.prefetch();
            run::<T, _, GROUPS, QUERIES, KEYS, HEAD>(schedule, queries, starts, out, log_sums, |waited| PlainKeys {
                keys: keys.open(waited),
                values: values.open(waited),
                starts: key_starts.open(waited),
            });
        }

        /// For keys in a paged cache.
        #[kernel(instances($($(<$half, $groups, $queries, $keys, $head>),*),*))]
        pub fn paged<T: Half + Factor, const GROUPS: u32, const QUERIES: u32, const KEYS: u32, const HEAD: u32>(
            schedule: Schedule,
            queries: Late<TensorMap<T>>,
            starts: Late<&[u32]>,
            out: Late<TensorMapMut<T>>,
            log_sums: Late<&[Cell<f32>]>,
            keys: Late<PagedMap<T>>,
            values: Late<PagedMap<T>>,
            tables: Late<&[u32]>,
            table_len: usize,
            lengths: Late<&[u32]>,
        ) {
            keys.prefetch();
            values.prefetch();
            run::<T, _, GROUPS, QUERIES, KEYS, HEAD>(schedule, queries, starts, out, log_sums, |waited| PagedKeys {
                keys: keys.open(waited),
                values: values.open(waited),
                tables: tables.open(waited),
                table_len,
                lengths: lengths.open(waited),
            });
        }
    };
}
with_attention_instances!(define);

#[inline(always)]
fn run<T: Half + Factor, K: Keys<T>, const GROUPS: u32, const QUERIES: u32, const KEYS: u32, const HEAD: u32>(
    schedule: Schedule,
    queries: Late<TensorMap<T>>,
    starts: Late<&[u32]>,
    out: Late<TensorMapMut<T>>,
    log_sums: Late<&[Cell<f32>]>,
    keys: impl FnOnce(overlap::Waited) -> K,
) {
    if GROUPS > 1 {
        pipeline::require_wgmma();
    }
    queries.prefetch();
    overlap::let_next_begin();
    let waited = overlap::wait_for_earlier();
    let (queries, starts, out, log_sums) =
        (queries.open(waited), starts.open(waited), out.open(waited), log_sums.open(waited));
    attend::<T, GROUPS, QUERIES, KEYS, HEAD>(Queries { queries, starts, out, log_sums }, keys(waited), schedule);
}
