//! The manual's examples, which run as tests.

#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/streams.md")]
#[doc = include_str!("../../docs/memory.md")]
#[doc = include_str!("../../docs/kernels.md")]
#[doc = include_str!("../../docs/graphs.md")]
#[doc = include_str!("../../docs/async.md")]
#[doc = include_str!("../../docs/sharing.md")]
struct Manual;
