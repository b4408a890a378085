//! Loading kernels, binding them to typed signatures, and launching them. tidegate's own go this way too.
//!
//! | File | Has |
//! |---|---|
//! | `methods` | The methods of `Device` and `Stream` |
//! | `bundle`, `image`, `module` | Code before it is loaded, and after |
//! | `bind`, `notes` | Getting a `Kernel` from a module, once its PTX is seen to match the program |
//! | `launch` | `Kernel`, and a launch's steps |
//! | `captured` | A launch as a graph keeps it |
//! | `dynamic` | A kernel of a shared library, whose signature is known only at run time |
//! | `parameter`, `signature` | Which arguments suit a parameter, and tuples of both |
//! | `pages`, `page_set` | A paged cache as an argument |
//! | `tensor_map` | Matrices as arguments, for kernels that use tiles |
//!
//! The table of the types that a `#[kernel]` can take is in `tidegate-device`.

mod bind;
mod bundle;
mod captured;
mod dynamic;
mod image;
mod launch;
mod methods;
mod module;
mod notes;
mod page_set;
mod pages;
mod parameter;
mod signature;
mod tensor_map;

pub use bind::{KernelOf, SignatureOf};
pub use bundle::Kernels;
pub use dynamic::{DynamicArgument, DynamicKernel, Strided};
pub use launch::Kernel;
pub use module::Module;
pub use page_set::{PageSet, check_distinct};
pub use pages::{Pages, PagesPtr, ReadPages};
pub use parameter::{Argument, Bool, In, InPages, InPtr, Out, OutPages, OutPtr, Parameter};
pub use signature::{Arguments, Signature};
pub use tensor_map::{InMap, InPagedMap, OutMap, PagedMatrix};
