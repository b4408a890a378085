//! The back end for a GPU.
//!
//! Each barrier and warp operation is an intrinsic of LLVM's, which LLVM knows not to duplicate or move. It would not
//! know that of the same instruction in `asm!`.

mod atomic;
mod collective;
mod entry;
mod library;
mod maths;
mod memory;
mod pipeline;
mod registers;
mod runtime;
mod tensor_cores;
mod wgmma;

pub use atomic::*;
pub use collective::*;
pub(crate) use maths::compute;
pub use maths::{is_f16, mul_add_to_odd};
pub use memory::*;
pub use pipeline::*;
pub use registers::*;
pub use tensor_cores::mma;
pub use wgmma::*;

/// What the macros expand to.
pub mod exports {
    pub use super::entry::{Passed, finish, join, note_options, values_before};
    pub use super::runtime::print;
    pub use crate::__entry as entry;
}
