//! Whether a launch on a stream may begin before the kernels ahead of it have ended.
//!
//! Such a kernel reaches its other arguments only after it has waited, and waits before it ends. So tracking holds as it is,
//! if nothing that may still be running has written what it reads early. Any number of overlapping kernels can be running at once,
//! back to the last that was launched ordinarily. All that came before that one had ended when it began.

use smallvec::SmallVec;

use super::access::Operand;
use crate::driver::Access;
use crate::error::Result;
use crate::timeline::{Points, Queue};

/// What a kernel that may overlap reads before it waits.
pub type EarlyReads<'a> = SmallVec<[Operand<'a>; 24]>;

/// Calls `launch`, and tells it whether to overlap. `queue` must already follow the writes to `early`.
pub fn launch<K>(queue: &Queue, early: &[Operand<'_>], launch: impl FnOnce(bool) -> Result<K>) -> Result<K> {
    let (mut writes, tail) = (Points::default(), queue.tail());
    early.iter().for_each(|read| writes.merge(&read.region.tracker.before_host(Access::Read)));
    // Another library's kernel, or one that goes around the tracking, may have written anything.
    if tail.is_exposed() || early.iter().any(|read| !read.region.is_tracked()) {
        return launch(false);
    }
    let have_ended = |ended: &Points| writes.iter().all(|write| write.is_finished() || ended.covers(write));
    if have_ended(&queue.ended_before_next().lock()) {
        return launch(true);
    }
    // Only now can another thread's launch be sure to come after this one.
    launch(false).inspect(|_| {
        let mut ended = queue.ended_before_next().lock();
        ended.prune(|point| !point.is_finished());
        ended.merge(&writes);
        ended.insert(tail);
    })
}
