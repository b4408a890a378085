//! Copies to ordinary host memory, which go through pinned chunks and wait for each.

use std::pin::Pin;
use std::time::Duration;

use bytemuck::Pod;

use crate::capturing;
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::memory::{Lien, PinnedBuffer, Readable, Region, View, as_one_operation};
use crate::size::MIB;
use crate::stream::Stream;
use crate::wait::Deadline;

const CHUNK: usize = 16 * MIB;

/// A future copies each chunk out within one poll, so its chunks are smaller.
const AWAITED_CHUNK: usize = 4 * MIB;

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
            let mut chunk = self.staging(CHUNK.min(bytes.len() - done), deadline)?;
            let range = done..done + chunk.len();
            if whole.is_none() && range.end < bytes.len() {
                whole = Some(as_one_operation(self, &[Region::of(from).read()])?);
            }
            self.copy(&View::<u8>::new(Region::of(from).slice::<u8>(range.clone())?), &mut chunk)?;
            bytes[range].copy_from_slice(chunk.read_by(deadline)?);
            done += chunk.len();
        }
        Ok(())
    }

    /// As [`download`](Self::download), as a future. The first chunk is queued by this call, so work that is queued next
    /// neither delays nor changes it. That is 4 MiB, or under a [limit](crate::PinnedPool::set_limit), at least 256 KiB.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let token = stream.upload(&[42u32])?;
    /// assert_eq!(stream.download_async(&token).await?, [42]);
    /// # Ok::<(), tidegate::Error>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn download_async<'a, T: Pod + Send>(
        &'a self,
        from: &'a impl Readable<T>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send {
        let (len, started) = (from.len(), self.start_download(Region::of(from)));
        async move {
            let ((mut first, lien), mut elements, mut done) = (started?, bytemuck::zeroed_vec::<T>(len), 0);
            let bytes = bytemuck::cast_slice_mut::<T, u8>(&mut elements);
            while done < bytes.len() {
                let Chunk { staging, copied } = match first.take() {
                    Some(chunk) => chunk,
                    None => {
                        let (stream, left) = (self.clone(), bytes.len() - done);
                        let source = lien.as_ref().expect("there is more").source();
                        let task =
                            async move { stream.next_chunk(left, |staging| source.copy(&stream, done, staging)) };
                        self.device().context().in_background(task).await?
                    }
                };
                copied.await?;
                bytes[done..][..staging.len()].copy_from_slice(staging.read_by(Deadline::Known)?);
                done += staging.len();
            }
            Ok(elements)
        }
    }

    /// The first chunk if there is any, and a lien if that is not all.
    #[track_caller]
    fn start_download(&self, from: Region<'_>) -> Result<(Option<Chunk>, Option<Lien>)> {
        capturing::refuse("download_async")?;
        let bytes = from.extent.bytes;
        let copy =
            |staging: &mut PinnedBuffer<u8>| self.copy(&View::<u8>::new(from.slice::<u8>(..staging.len())?), staging);
        let first = (bytes > 0).then(|| self.next_chunk(bytes, copy)).transpose()?;
        let is_all = first.as_ref().is_none_or(|chunk| chunk.staging.len() == bytes);
        Ok((first, (!is_all).then(|| Lien::on(from, self)).transpose()?))
    }

    fn next_chunk(&self, left: usize, copy: impl FnOnce(&mut PinnedBuffer<u8>) -> Result<()>) -> Result<Chunk> {
        let mut staging = self.staging_at_once(AWAITED_CHUNK.min(left))?;
        copy(&mut staging)?;
        Ok(Chunk { copied: Box::pin(staging.idle_for(Access::Read)), staging })
    }
}

/// Part of an awaited download, whose copy has been queued.
struct Chunk {
    staging: PinnedBuffer<u8>,
    copied: Pin<Box<dyn Future<Output = Result<()>> + Send>>,
}
