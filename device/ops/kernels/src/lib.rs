//! The kernels that `tidegate-ops` launches. They are apart from `tidegate-ops-device`, or each crate that used that would compile them too.

#![forbid(unsafe_code)]

pub mod arrays;
pub mod attention;
pub mod matmul;
pub mod repack;
