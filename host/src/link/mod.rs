//! Buffers and progress between two processes.
//!
//! Three ideas explain the design.
//!
//! - **What a call has accepted is out of its process's hands.** Each end writes its messages to a log in shared memory, which
//!   neither fills nor dies with its writer. A Unix socket carries only what memory cannot: descriptors and wakes.
//! - **No stream ever waits for another process**, which might die. A buffer or a layer is sent at once, with the value that a
//!   counter in shared memory will have when the work on it has finished. Only the receiver's host waits on that counter.
//! - **Ownership crosses with the memory.** Lending takes the buffer by value, so the lender cannot write it, and a link stays
//!   open while anything borrowed is in use. So the peer's close, or its death, proves that nobody is reading. A fault does
//!   not: it ends the waits, and the loans stay. Shareable memory is never cached, so a drop on one side cannot give it to a new
//!   buffer while the other side reads.
//!
//! Each layer imports only from those below it.
//!
//! | Layer | Job |
//! |---|---|
//! | `listener`, `endpoint`, `loan`, `parcel` | The public types; [`Link`] is in `endpoint` |
//! | `receive` | The link's thread, and what has come and waits to be received |
//! | `send` | Writing to the peer, and showing it how far each stream has got |
//! | `transport` | Messages, the socket, shared memory, and whether the peer is alive |
//!
//! `pages` shares PyTorch's tensors. It has no `Link`, and uses only `transport`.

mod endpoint;
mod listener;
mod loan;
mod pages;
mod parcel;
mod receive;
mod send;
mod transport;

pub use endpoint::Link;
pub use listener::LinkListener;
pub use loan::Loan;
pub use pages::{ImportedPages, PageServer, PagesHandle};
pub use parcel::Parcel;
