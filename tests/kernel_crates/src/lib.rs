//! The kernel crates that the tests and the benchmarks launch, each with its PTX. They are gathered here because a
//! build script cannot tell whether its package is being tested.

macro_rules! crates {
    ($($module:ident, $name:literal: $kernels:ident;)*) => {$(
        #[doc = concat!("The crate `", stringify!($kernels), "`.")]
        pub mod $module {
            pub use ::$kernels::*;

            /// Its PTX.
            pub const KERNELS: tidegate::Kernels = tidegate::include_kernels!($name);
        }
    )*};
}

crates! {
    arrays, "arrays": array_kernels;
    corpus, "corpus": corpus;
    features, "features": feature_kernels;
    for_75, "for_75": recent_kernels;
    for_90, "for_90": recent_kernels;
    pipelines, "pipelines": pipeline_kernels;
    rust_cuda, "rust_cuda": rust_cuda_kernels;
    semantics, "semantics": semantics_kernels;
    timed, "timed": bench_kernels;
}
