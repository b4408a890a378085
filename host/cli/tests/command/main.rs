//! The `tidegate` command, through its real binary.
//!
//! These tests also run where they were not built. So the binary is `TIDEGATE_BIN` if that is set, and
//! data is found from the working directory, which must be this package's.

mod info;
mod pages;
#[path = "../../src/trace/snapshot/tests/pickler.rs"]
mod pickler;
mod pipeline;
mod recorded;
mod replay;
mod snapshot;
mod support;
mod usage;
