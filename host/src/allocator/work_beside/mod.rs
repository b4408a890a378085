//! Work beside: who is worth waiting for when memory runs out.
//!
//! Work that is waiting frees nothing, so each `WorkBeside` keeps a table of its declared work, and of what that work's threads
//! and futures wait for: memory, or a pool's job. When all of them are waiting and no request fits, that is a deadlock. One
//! request then gives up its role, a side request if there is any, and so fails.

mod deadlock;
mod declare;
mod waits;

pub use deadlock::{Role, SpaceId};
pub use declare::{WorkBeside, WorkGuard};
pub use waits::{Awaitable, Awaited, RoleId, Waiter};
