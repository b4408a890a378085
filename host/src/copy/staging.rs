//! Getting the pinned chunk for part of a blocking copy to or from ordinary memory, and the stream to copy it on.
//!
//! With no room, a copy waits until it could start. It then goes through a reserve, on a stream of the pinned pool's own where
//! nothing can stall it. So staging waits at most for the work that the copy must follow.

use super::buffers::copy;
use crate::buffer::in_graphs::ReplayLocks;
use crate::buffer::{Operand, PinnedBuffer, Region, as_one_operation, submit};
use crate::driver::Access;
use crate::error::Result;
use crate::stream::Stream;
use crate::timeline::Point;
use crate::wait::{Deadline, poll_until};

/// Queues the copies of one chunk, in the order of a stream.
pub struct Copier<'a> {
    stream: &'a Stream,
    /// What the copies do to the buffer.
    access: Access,
    /// The pool's stream, if they go on that. All the work that they must follow has then finished, and the locks keep a graph
    /// from adding to it.
    detour: Option<(Stream, ReplayLocks)>,
}

impl Copier<'_> {
    /// Copies between `chunk` and a `part` of the buffer that it was staged for.
    #[track_caller]
    pub fn copy(&self, part: Region<'_>, chunk: &mut PinnedBuffer<u8>) -> Result<()> {
        let Some((pool_stream, _)) = &self.detour else { return self.copy_on(self.stream, part, chunk) };
        submit(self.stream.queue(), &[Operand { region: part, access: self.access }], || {
            // SAFETY: the earlier work on these bytes has finished. `submit` notes this use on the caller's stream, which
            // is made to follow it.
            let copied = self.copy_on(pool_stream, unsafe { part.untracked() }, chunk);
            self.stream.wait_stream(pool_stream).and(copied)
        })
    }

    #[track_caller]
    fn copy_on(&self, stream: &Stream, part: Region<'_>, chunk: &mut PinnedBuffer<u8>) -> Result<()> {
        match self.access {
            Access::Read => copy(stream, part, Region::of(chunk)),
            Access::Write => copy(stream, Region::of(chunk), part),
        }
    }
}

/// A chunk for up to `bytes`, which is not zero, of a copy that uses `operand`.
///
/// With no room for one, this waits, but at most until the work that the copy must follow has finished.
pub fn stage<'a>(
    stream: &'a Stream,
    bytes: usize,
    operand: Operand<'_>,
    deadline: Deadline,
) -> Result<(PinnedBuffer<u8>, Copier<'a>)> {
    let (device, pool) = (stream.device(), stream.device().pinned_pool());
    let take = || pool.stage(bytes, stream.queue().timeline(), deadline);
    let (mut found, mut detour) = (take()?, None);
    if found.is_none() {
        let (locks, start) = (as_one_operation(stream, &[operand])?, prepare_for(stream, operand)?);
        poll_until(deadline, "room for staging", || {
            let can_start = start.poll()?;
            pool.collect_staging();
            found = take()?;
            Ok(found.is_some() || can_start)
        })?;
        if found.is_none() {
            detour = Some((pool_stream(stream)?, locks));
        }
    }
    let piece = found.map_or_else(|| pool.reserve_for_thread(deadline), Ok)?;
    Ok((PinnedBuffer::in_piece(device, piece, bytes), Copier { stream, access: operand.access, detour }))
}

/// Orders the stream as for work on `operand`, and returns the point at which that work could start.
pub fn prepare_for(stream: &Stream, operand: Operand<'_>) -> Result<Point> {
    stream.device().context().check_peer(operand.region.place.device)?;
    operand.region.check_settled()?;
    submit(stream.queue(), &[operand], || Ok(())).map(|()| stream.queue().tail())
}

/// The pinned pool's stream, for a copy that can start at once. If the device has no memory for a stream, `stream` serves.
pub fn pool_stream(stream: &Stream) -> Result<Stream> {
    match stream.device().pinned_pool().own_queue() {
        Err(error) if error.is_driver_out_of_memory() => Ok(stream.clone()),
        queue => Ok(Stream::new(stream.device(), queue?)),
    }
}
