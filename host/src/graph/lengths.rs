//! What keeps a replay within the buffers that can be resized. A resize and a replay exclude each other, as any write does.

use std::sync::Arc;

use super::captured::ReplayCheck;
use super::node::NodeLaunch;
use crate::allocator::Growable;
use crate::driver::{Launch, Origin, RawExecutable, RawNode};
use crate::error::{Error, Result};
use crate::timeline::Context;

/// How far into a buffer a graph's fixed ranges go.
pub struct FixedRanges {
    pub memory: Arc<Growable>,
    pub bytes: usize,
}

impl ReplayCheck for FixedRanges {
    fn check(&self) -> Result<()> {
        let (start, needed, present) = (self.memory.range().start, self.bytes, self.memory.bytes());
        if needed <= present {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the graph uses {needed} bytes of the buffer at {start}, which has been shortened to {present}; \
             lengthen it, or capture again"
        )))
    }
}

/// A kernel's node that is passed the whole of some such buffers.
pub struct FollowingNode {
    pub node: RawNode,
    pub origin: Origin,
    pub overlaps: bool,
    pub launch: Box<dyn NodeLaunch>,
}

impl FollowingNode {
    /// Gives the later launches of `executable` the present lengths. It calls the driver only if one has changed.
    ///
    /// # Safety
    /// The node must be the executable's, and no other thread may use that meanwhile.
    pub unsafe fn update(&mut self, context: &Context, executable: RawExecutable) -> Result<()> {
        let Self { node, origin, overlaps, .. } = *self;
        self.launch.pass_if_resized(&mut |launch| {
            // SAFETY: the caller vouches for the handles. The kernel is safe with any length, and its edges allow for the greatest.
            context.with_room(|| unsafe {
                context.driver().set_launch(executable, node, origin, &Launch { overlaps, ..*launch })
            })
        })
    }
}
