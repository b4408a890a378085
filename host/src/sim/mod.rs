//! The simulated device: real asynchronous queues, real memory that is backed lazily, and the very functions that a GPU runs.
//!
//! It runs work inside the host's own calls, one operation at a time, in an order that a seed picks. A background thread steps
//! in only when the host stops asking. So a program on one thread replays from its seed, which a free-running executor would not
//! allow, and a program that never asks still makes progress.
//!
//! Each layer imports only from those above it:
//!
//! | Modules | Job |
//! |---|---|
//! | `options`, `address_space` | What a simulation is made of, and its memory |
//! | `checker` | Finds races between streams, as work is queued |
//! | `kernel` | Runs one launch, and finds bugs inside it |
//! | `executor` | The streams' queues, and which operation runs next |
//! | `graph` | Graphs' nodes, and the streams that they run on |
//! | `machine` | All that the devices of one simulation share, behind one lock |
//! | `driver` | The driver's calls |
//! | `simulation`, `explore` | The public API |

mod address_space;
mod checker;
mod driver;
mod executor;
mod explore;
mod graph;
mod kernel;
mod machine;
mod options;
mod pages;
mod simulation;

pub use driver::Simulated;
pub use explore::FailedSeed;
pub use machine::Machine;
pub use options::SimulationOptions;
pub use simulation::Simulation;
