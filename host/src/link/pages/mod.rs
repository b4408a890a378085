//! Sharing cached memory after the fact, by a string of bytes, as PyTorch does.
//!
//! A descriptor does not fit in a string, so the string names a socket that gives them out. The sender keeps the memory
//! allocated for as long as any receiver has it, by means of its own.
//!
//! The server hangs up on a receiver that has stopped, so that it holds up no other. When that goes on, it connects again and
//! asks for the rest.

mod handle;
mod receiver;
mod server;

pub use handle::PagesHandle;
pub use receiver::ImportedPages;
pub use server::PageServer;
