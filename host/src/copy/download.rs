//! Copies to ordinary host memory, which go through pinned chunks and wait for each.

use std::time::Duration;

use bytemuck::Pod;

use crate::buffer::{Readable, Region, as_one_operation};
use crate::capturing;
use crate::error::{Error, Result};
use crate::size::MIB;
use crate::stream::Stream;
use crate::wait::Deadline;

const CHUNK: usize = 16 * MIB;

impl Stream {
    /// Copies `from` to a vector, and blocks until that has finished.
    #[track_caller]
    pub fn download<T: Pod>(&self, from: &impl Readable<T>) -> Result<Vec<T>> {
        capturing::refuse("download")?;
        let mut elements = bytemuck::zeroed_vec(from.len());
        self.download_by(from, &mut elements, Deadline::Never).map(|()| elements)
    }

    /// As [`download`](Self::download), for `timeout` at most.
    #[track_caller]
    pub fn download_timeout<T: Pod>(&self, from: &impl Readable<T>, timeout: Duration) -> Result<Vec<T>> {
        capturing::refuse("download_timeout")?;
        let (deadline, mut elements) = (Deadline::after(timeout), bytemuck::zeroed_vec(from.len()));
        self.download_by(from, &mut elements, deadline).map(|()| elements)
    }

    /// As [`download`](Self::download), into elements of the same length.
    #[track_caller]
    pub fn download_into<T: Pod>(&self, from: &impl Readable<T>, elements: &mut [T]) -> Result<()> {
        capturing::refuse("download_into")?;
        self.download_by(from, elements, Deadline::Never)
    }

    /// As [`download_into`](Self::download_into), for `timeout` at most. After a timeout, some elements may have been set.
    #[track_caller]
    pub fn download_into_timeout<T: Pod>(
        &self,
        from: &impl Readable<T>,
        elements: &mut [T],
        timeout: Duration,
    ) -> Result<()> {
        capturing::refuse("download_into_timeout")?;
        self.download_by(from, elements, Deadline::after(timeout))
    }

    #[track_caller]
    fn download_by<T: Pod>(&self, from: &impl Readable<T>, elements: &mut [T], deadline: Deadline) -> Result<()> {
        if elements.len() != from.len() {
            return Err(Error::LengthMismatch { expected: from.len(), found: elements.len() });
        }
        let (bytes, mut done, mut whole) = (bytemuck::cast_slice_mut::<T, u8>(elements), 0, None);
        while done < bytes.len() {
            let (mut chunk, copier) = self.staging(CHUNK.min(bytes.len() - done), Region::of(from).read(), deadline)?;
            let range = done..done + chunk.len();
            if whole.is_none() && range.end < bytes.len() {
                whole = Some(as_one_operation(self, &[Region::of(from).read()])?);
            }
            copier.copy(Region::of(from).slice::<u8>(range.clone())?, &mut chunk)?;
            bytes[range].copy_from_slice(chunk.read_by(deadline)?);
            done += chunk.len();
        }
        Ok(())
    }
}
