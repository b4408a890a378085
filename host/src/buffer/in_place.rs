//! The host's copies to and from a buffer that it can address. They end when they return, so they can go between two
//! replays of a graph, as a slice cannot.

use std::time::Duration;

use bytemuck::Pod;

use super::owned::{Buffer, Memory};
use super::region::within;
use crate::driver::gdrcopy::GdrWindow;
use crate::driver::{Access, HostMapping};
use crate::error::Result;
use crate::id::HostAddress;
use crate::wait::Deadline;

/// [`Pinned`](crate::Pinned) or [`HostAccessible`](crate::HostAccessible) memory.
pub trait InPlace: Memory {
    /// Where the host finds it, and the window that it must be copied through. None if it is empty.
    fn reach(&self) -> Option<(HostMapping, Option<&GdrWindow>)>;
}

impl<T: Pod, M: InPlace> Buffer<T, M> {
    /// Fills `elements` from index `start` on, after blocking until the GPU work that writes the buffer
    /// has finished.
    #[track_caller]
    pub fn read_at(&self, start: usize, elements: &mut [T]) -> Result<()> {
        self.copy_out(start, elements, Deadline::Never)
    }

    /// As [`read_at`](Self::read_at), for `timeout` at most.
    #[track_caller]
    pub fn read_at_timeout(&self, start: usize, elements: &mut [T], timeout: Duration) -> Result<()> {
        self.copy_out(start, elements, Deadline::after(timeout))
    }

    /// As [`read_at`](Self::read_at), but [`NotReady`](crate::Error::NotReady) unless that work is known to have finished.
    #[track_caller]
    pub fn try_read_at(&self, start: usize, elements: &mut [T]) -> Result<()> {
        self.copy_out(start, elements, Deadline::Known)
    }

    /// Stores `elements` from index `start` on, after blocking until all the GPU work on the buffer has finished.
    #[track_caller]
    pub fn write_at(&mut self, start: usize, elements: &[T]) -> Result<()> {
        self.copy_in(start, elements, Deadline::Never)
    }

    /// As [`write_at`](Self::write_at), for `timeout` at most.
    #[track_caller]
    pub fn write_at_timeout(&mut self, start: usize, elements: &[T], timeout: Duration) -> Result<()> {
        self.copy_in(start, elements, Deadline::after(timeout))
    }

    /// As [`write_at`](Self::write_at), but [`NotReady`](crate::Error::NotReady) unless that work is known to have finished.
    #[track_caller]
    pub fn try_write_at(&mut self, start: usize, elements: &[T]) -> Result<()> {
        self.copy_in(start, elements, Deadline::Known)
    }

    #[track_caller]
    fn copy_out(&self, start: usize, elements: &mut [T], deadline: Deadline) -> Result<()> {
        // SAFETY: the bytes are the buffer's, their writes have finished, and no other can be queued meanwhile.
        self.with_elements(start, elements.len(), Access::Read, deadline, |from, window| unsafe {
            let to: &mut [u8] = bytemuck::cast_slice_mut(elements);
            match window {
                Some(window) => window.read(from, to)?,
                None => from.as_ptr::<u8>().copy_to_nonoverlapping(to.as_mut_ptr(), to.len()),
            }
            Ok(())
        })
    }

    #[track_caller]
    fn copy_in(&mut self, start: usize, elements: &[T], deadline: Deadline) -> Result<()> {
        // SAFETY: as for reading, and the same holds for reads.
        self.with_elements(start, elements.len(), Access::Write, deadline, |to, window| unsafe {
            let from: &[u8] = bytemuck::cast_slice(elements);
            match window {
                Some(window) => window.write(to, from)?,
                None => to.as_ptr::<u8>().copy_from_nonoverlapping(from.as_ptr(), from.len()),
            }
            Ok(())
        })
    }

    /// Gives `copy` the place of `len` elements from `start` once the host may reach them, unless there are none.
    #[track_caller]
    fn with_elements(
        &self,
        start: usize,
        len: usize,
        access: Access,
        deadline: Deadline,
        copy: impl FnOnce(HostAddress, Option<&GdrWindow>) -> Result<()>,
    ) -> Result<()> {
        within(start..start.saturating_add(len), self.len())?;
        self.span.process.check()?;
        let _lock = self.span.wait_for_host(access, deadline)?;
        let Some((mapping, window)) = self.memory.reach().filter(|_| len > 0) else { return Ok(()) };
        copy(mapping.host_of(self.address().byte_add(start * size_of::<T>())), window)
    }
}
