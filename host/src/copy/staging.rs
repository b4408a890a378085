//! Getting the pinned chunk for part of a blocking copy to or from ordinary memory, and the stream to copy it on.

use std::any::Any;

use crate::buffer::{Operand, PinnedBuffer, Region, Route, View, ViewMut, as_one_operation};
use crate::driver::Access;
use crate::error::Result;
use crate::stream::Stream;
use crate::timeline::Point;
use crate::wait::{Deadline, poll_until};

/// Queues the copies of one chunk, in the order of a stream.
pub(super) struct Copier<'a> {
    stream: &'a Stream,
    /// What the copies do to the buffer.
    access: Access,
    aside: Option<Aside>,
}

/// For a copy on the pool's stream. All the work that it must follow has finished.
struct Aside {
    stream: Stream,
    /// Keeps a graph from adding to that work.
    _visits: Box<dyn Any>,
}

impl Copier<'_> {
    /// Copies between `chunk` and a `part` of the buffer that it was staged for.
    #[track_caller]
    pub fn copy(&self, part: Region<'_>, chunk: &mut PinnedBuffer<u8>) -> Result<()> {
        let Some(aside) = &self.aside else { return self.copy_on(self.stream, part, chunk) };
        Route::now(self.stream.queue(), &[Operand { region: part, access: self.access }], || {
            // SAFETY: the earlier work on these bytes has finished. The route notes this use on the caller's stream, which
            // is made to follow it.
            let copied = self.copy_on(&aside.stream, unsafe { part.untracked() }, chunk);
            self.stream.wait_stream(&aside.stream).and(copied)
        })
    }

    #[track_caller]
    fn copy_on(&self, stream: &Stream, part: Region<'_>, chunk: &mut PinnedBuffer<u8>) -> Result<()> {
        match self.access {
            Access::Read => stream.copy(&View::<u8>::new(part), chunk),
            Access::Write => stream.copy(chunk, &mut ViewMut::<u8>::new(part)),
        }
    }
}

impl Stream {
    /// A chunk for up to `bytes`, which is not zero, of a copy that uses `operand`.
    ///
    /// With no room for one, this waits, but at most until the work that the copy must follow has finished.
    pub(super) fn staging(
        &self,
        bytes: usize,
        operand: Operand<'_>,
        deadline: Deadline,
    ) -> Result<(PinnedBuffer<u8>, Copier<'_>)> {
        let (device, pool) = (self.device(), self.device().pinned_pool());
        let stage = || pool.stage(bytes, self.queue().timeline(), deadline);
        let (mut found, mut aside) = (stage()?, None);
        if found.is_none() {
            let (_visits, start) = (Box::new(as_one_operation(self, &[operand])?), self.prepare_for(operand)?);
            poll_until(deadline, "room for staging", || {
                let can_start = start.poll()?;
                pool.collect_staging();
                found = stage()?;
                Ok(found.is_some() || can_start)
            })?;
            aside = found.is_none().then(|| self.aside().map(|stream| Aside { stream, _visits })).transpose()?;
        }
        let piece = found.map_or_else(|| pool.reserve_for_thread(deadline), Ok)?;
        Ok((device.buffer_in(piece, bytes), Copier { stream: self, access: operand.access, aside }))
    }

    /// Orders the stream as for work on `operand`, and returns the point at which that work could start.
    pub(super) fn prepare_for(&self, operand: Operand<'_>) -> Result<Point> {
        self.device().context().check_peer(operand.region.place.device)?;
        operand.region.check_settled()?;
        Route::now(self.queue(), &[operand], || Ok(())).map(|()| self.queue().tail())
    }

    /// The pinned pool's stream, for a copy that can start at once. If the device has no memory for a stream, this one does.
    pub(super) fn aside(&self) -> Result<Stream> {
        match self.device().pinned_pool().own_queue() {
            Err(error) if error.is_driver_out_of_memory() => Ok(self.clone()),
            queue => Ok(Stream::new(self.device(), queue?)),
        }
    }
}
