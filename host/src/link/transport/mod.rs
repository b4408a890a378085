//! What lies between two processes: a socket, and shared memory in each direction. It knows nothing of streams or buffers.

pub mod connection;
pub mod descriptors;
mod log;
pub mod message;
pub mod robust_mutex;
pub mod shared_memory;
pub mod socket;
