//! What keeps a replay within the buffers that can be resized. A resize and a replay exclude each other, as any write does.

use std::sync::Arc;

use super::captured::ReplayCheck;
use super::node::NodeLaunch;
use crate::allocator::Growable;
use crate::driver::{Launch, Origin, RawExecutable, RawNode};
use crate::error::{Error, Result};
use crate::timeline::Context;

/// What a graph needs of one such buffer.
pub struct Reach {
    pub memory: Arc<Growable>,
    /// How far its fixed ranges go.
    pub fixed_bytes: usize,
    /// The graph's device, if that is a peer whose kernels follow the length. The buffer may have had no page to open to it.
    pub peer: Option<Arc<Context>>,
}

impl ReplayCheck for Reach {
    fn check(&self) -> Result<()> {
        let (start, needed, present) = (self.memory.range().start, self.fixed_bytes, self.memory.bytes());
        if let Some(peer) = self.peer.as_ref().filter(|_| present > 0)
            && !self.memory.group().open_to(peer)?
        {
            return Err(Error::out_of_reach(self.memory.group().device(), peer.info().id));
        }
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
