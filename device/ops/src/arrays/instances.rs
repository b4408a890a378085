//! The macros that define kernels in the crate that uses them. Each kernel only calls the function of its name.

/// Defines the kernels `reduce`, `scan` and `scan_segments`, with an instance for each [`Operation`](crate::arrays::Operation) or
/// [`Fold`](crate::arrays::Fold) that is listed. The [module](crate::arrays) has an example.
#[macro_export]
macro_rules! fold_kernels {
    ($($fold:ty),+ $(,)?) => {
        /// For `Ops::reduce_with`.
        #[$crate::arrays::device::kernel(
            max_threads = $crate::arrays::shares::THREADS,
            min_blocks = $crate::arrays::shares::min_blocks($crate::arrays::reduce::item_bytes::<F>()),
            unroll,
            instances($(<$fold>),+)
        )]
        pub fn reduce<F: $crate::arrays::Fold>(
            fold: F,
            shares: $crate::arrays::shares::Shares,
            items: $crate::arrays::device::Late<&[<F as $crate::arrays::Fold>::Item]>,
            totals: $crate::arrays::device::Late<&[$crate::arrays::device::Atomic<u64>]>,
            out: $crate::arrays::device::Late<&$crate::arrays::device::Cell<<F as $crate::arrays::Fold>::Output>>,
        ) {
            let waited = $crate::arrays::device::overlap::wait_for_earlier();
            $crate::arrays::reduce::reduce(fold, shares, items.open(waited), totals.open(waited), out.open(waited));
        }

        /// For `Ops::scan_with`.
        #[$crate::arrays::device::kernel(
            max_threads = $crate::arrays::shares::THREADS,
            min_blocks = $crate::arrays::shares::min_blocks($crate::arrays::scan::item_bytes::<F>(false)),
            unroll,
            instances($(<$fold>),+)
        )]
        pub fn scan<F: $crate::arrays::Fold>(
            fold: F,
            is_inclusive: bool,
            items: &[<F as $crate::arrays::Fold>::Item],
            tree: &[$crate::arrays::device::Atomic<u64>],
            out: &[$crate::arrays::device::Cell<<F as $crate::arrays::Fold>::Output>],
        ) {
            $crate::arrays::scan::scan::<F, false>(fold, is_inclusive, &[], items, tree, out);
        }

        /// For `Ops::scan_segments_with`.
        #[$crate::arrays::device::kernel(
            max_threads = $crate::arrays::shares::THREADS,
            min_blocks = $crate::arrays::shares::min_blocks($crate::arrays::scan::item_bytes::<F>(true)),
            unroll,
            instances($(<$fold>),+)
        )]
        pub fn scan_segments<F: $crate::arrays::Fold>(
            fold: F,
            is_inclusive: bool,
            segments: &[u32],
            items: &[<F as $crate::arrays::Fold>::Item],
            tree: &[$crate::arrays::device::Atomic<u64>],
            out: &[$crate::arrays::device::Cell<<F as $crate::arrays::Fold>::Output>],
        ) {
            $crate::arrays::scan::scan::<F, true>(fold, is_inclusive, segments, items, tree, out);
        }
    };
}

/// Defines the kernel `select`, with an instance for each [`Predicate`](crate::arrays::Predicate) that is listed. That has an example.
#[macro_export]
macro_rules! select_kernel {
    ($($predicate:ty),+ $(,)?) => {
        /// For `Ops::select_with` and `Ops::partition_with`.
        #[$crate::arrays::device::kernel(
            max_threads = $crate::arrays::shares::THREADS,
            min_blocks = $crate::arrays::shares::min_blocks(size_of::<<P as $crate::arrays::Predicate>::Item>()),
            unroll,
            instances($(<$predicate>),+)
        )]
        pub fn select<P: $crate::arrays::Predicate>(
            predicate: P,
            items: &[<P as $crate::arrays::Predicate>::Item],
            tree: &[$crate::arrays::device::Atomic<u64>],
            kept: &[$crate::arrays::device::Cell<<P as $crate::arrays::Predicate>::Item>],
            rest: &[$crate::arrays::device::Cell<<P as $crate::arrays::Predicate>::Item>],
            count: &$crate::arrays::device::Cell<u64>,
        ) {
            $crate::arrays::select::select(predicate, items, tree, kept, rest, count);
        }
    };
}

/// Defines the kernel `histogram`, with an instance for each [`Binning`](crate::arrays::Binning) that is listed. That has an example.
#[macro_export]
macro_rules! histogram_kernel {
    ($($binning:ty),+ $(,)?) => {
        /// For `Ops::histogram_with`.
        #[$crate::arrays::device::kernel(max_threads = $crate::arrays::shares::THREADS, unroll, instances($(<$binning>),+))]
        pub fn histogram<B: $crate::arrays::Binning>(
            binning: B,
            shares: $crate::arrays::shares::Shares,
            items: &[<B as $crate::arrays::Binning>::Item],
            counts: &[$crate::arrays::device::Atomic<u64>],
        ) {
            $crate::arrays::histogram::histogram(binning, shares, items, counts);
        }
    };
}
