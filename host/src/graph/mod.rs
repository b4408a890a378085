//! CUDA graphs: capturing a thread's work once, and replaying it with one driver call.
//!
//! Capturing is a mode of the calling thread. Its work is recorded as nodes, each with the bytes that it reads and writes. When
//! the capture ends, its temporaries are placed, and the driver is given the nodes with the edges that those bytes call for. No
//! stream is touched, so other threads cannot spoil it. The driver's own capture, which any thread can spoil, is open only around
//! another library's calls.
//!
//! | Job | Modules |
//! |---|---|
//! | the methods of `Stream` | `methods` |
//! | sending work to a stream, to the capture, or to another library's | `route`, which asks `current` |
//! | recording nodes | `builder`, `node`; `library` for another library's |
//! | making the edges | `edges` |
//! | giving the nodes and edges to the driver | `Capture::build`, in `builder` |
//! | memory that the capture allocates | `temporaries` |
//! | buffers that are resized between replays | `lengths` |
//! | the result, and its replay | `captured`, `graphviz` |
//!
//! How a replay is ordered against other uses of its buffers is part of their tracking, in [`crate::buffer::in_graphs`].

mod builder;
mod captured;
pub mod current;
mod edges;
mod graphviz;
mod lengths;
mod library;
mod methods;
mod node;
mod route;
mod temporaries;

pub use captured::{CapturedGraph, ReplayCheck};
pub use node::{NodeLaunch, PassLaunch, Relocate, Visibility};
pub use route::Route;
pub use temporaries::GraphPool;
