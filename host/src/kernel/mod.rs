//! Loading kernels, binding them to typed signatures, and launching them. tidegate's own go this way too.

mod bind;
mod bundle;
mod image;
mod launch;
mod module;
mod notes;
mod page_set;
mod pages;
mod parameter;
mod signature;

pub use bind::KernelOf;
pub use bundle::Kernels;
pub use launch::Kernel;
pub use module::Module;
pub use page_set::{PageSet, SetTable, check_distinct};
pub use pages::{Pages, PagesPtr, ReadPages, SetBytes};
pub use parameter::{Argument, Bool, In, InPages, InPtr, Out, OutPages, OutPtr, Parameter};
pub use signature::{Arguments, Signature};
