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
mod registers;
mod runtime;
mod tensor_cores;

pub use atomic::*;
pub use collective::*;
pub(crate) use maths::compute;
pub use memory::*;
pub use registers::*;
pub use tensor_cores::mma;

/// What the macros expand to.
pub mod exports {
    pub use super::entry::{Passed, finish, join, note_options};
    pub use super::runtime::print;
    pub use crate::__entry as entry;
}
