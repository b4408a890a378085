//! The methods of `Stream` that copy.

use std::time::Duration;

use bytemuck::Pod;

use super::buffers::copy;
use super::download::download;
use super::download_async::Download;
use super::upload::upload;
use crate::buffer::{Buffer, Readable, Region, Writable};
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::wait::Deadline;

/// # Copying
impl Stream {
    /// Queues a copy between two pieces of memory of the same length. Either may be on this device, on
    /// another, or pinned.
    #[track_caller]
    pub fn copy<T: Pod>(&self, from: &impl Readable<T>, to: &mut impl Writable<T>) -> Result<()> {
        check_same_len(from.len(), to.len())?;
        copy(self, Region::of(from), Region::of(to))
    }

    /// Allocates a buffer, and queues a copy of `from` into it.
    #[track_caller]
    pub fn alloc_copy<T: Pod>(&self, from: &impl Readable<T>) -> Result<Buffer<T>> {
        let mut buffer = self.alloc_scratch(from.len())?;
        self.copy(from, &mut buffer).map(|()| buffer)
    }

    /// Allocates a buffer, and queues a copy of `elements` into it, as [`upload_into`](Self::upload_into) does.
    #[track_caller]
    pub fn upload<T: Pod>(&self, elements: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc_scratch(elements.len())?;
        self.upload_into(elements, &mut buffer).map(|()| buffer)
    }

    /// Queues a copy from ordinary host memory. The elements are first copied to pinned memory, in chunks of
    /// up to 2 MiB, so they may change as soon as it returns.
    ///
    /// It does not wait for the GPU, unless the copies in flight fill the [bound on staging](crate::PinnedStats::staging_bound_bytes)
    /// or the pinned pool's [limit](crate::PinnedPool::set_limit). Even then, it waits at most for the work that it must follow.
    ///
    /// In a capture, the graph keeps the elements in pinned memory, or on the device if the pinned limit has no room.
    #[track_caller]
    pub fn upload_into<T: Pod>(&self, elements: &[T], to: &mut impl Writable<T>) -> Result<()> {
        check_same_len(elements.len(), to.len())?;
        upload(self, bytemuck::cast_slice(elements), Region::of(to))
    }

    /// Copies `from` to a vector, and blocks until that has finished. It goes through pinned memory, in chunks of up to 16 MiB.
    #[track_caller]
    pub fn download<T: Pod>(&self, from: &impl Readable<T>) -> Result<Vec<T>> {
        let mut elements = bytemuck::zeroed_vec(from.len());
        self.download_by("download", from, &mut elements, Deadline::Never).map(|()| elements)
    }

    /// As [`download`](Self::download), for `timeout` at most.
    #[track_caller]
    pub fn download_timeout<T: Pod>(&self, from: &impl Readable<T>, timeout: Duration) -> Result<Vec<T>> {
        let (deadline, mut elements) = (Deadline::after(timeout), bytemuck::zeroed_vec(from.len()));
        self.download_by("download_timeout", from, &mut elements, deadline).map(|()| elements)
    }

    /// As [`download`](Self::download), into elements of the same length.
    #[track_caller]
    pub fn download_into<T: Pod>(&self, from: &impl Readable<T>, elements: &mut [T]) -> Result<()> {
        self.download_by("download_into", from, elements, Deadline::Never)
    }

    /// As [`download_into`](Self::download_into), for `timeout` at most. After a timeout, some elements may have been set.
    #[track_caller]
    pub fn download_into_timeout<T: Pod>(
        &self,
        from: &impl Readable<T>,
        elements: &mut [T],
        timeout: Duration,
    ) -> Result<()> {
        self.download_by("download_into_timeout", from, elements, Deadline::after(timeout))
    }

    /// As [`download`](Self::download), as a future. It gives the values as they are after the work queued before this call.
    /// Later work neither changes nor delays them.
    ///
    /// The call queues a first chunk of up to 4 MiB, and the rest is read as the future is polled. Pending downloads pin at most
    /// half of the pinned limit, and half of the default bound on staging. One that gets no chunk is read 256 KiB at a time.
    ///
    /// A graph can write a borrowed buffer. So if one writes `from`, or `from` is `untracked` or in a
    /// [memory group](crate::MemoryGroup), the call takes all of it at once: into pinned memory if there is room, or else into a copy on
    /// the device, or else by blocking.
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
        let (len, download) = (from.len(), Download::start(self, Region::of(from)));
        async move {
            let (download, mut elements) = (download?, bytemuck::zeroed_vec::<T>(len));
            download.finish(bytemuck::cast_slice_mut(&mut elements)).await.map(|()| elements)
        }
    }

    #[track_caller]
    fn download_by<T: Pod>(
        &self,
        call: &'static str,
        from: &impl Readable<T>,
        elements: &mut [T],
        deadline: Deadline,
    ) -> Result<()> {
        self.uncaptured(call)?;
        check_same_len(from.len(), elements.len())?;
        download(self, Region::of(from), bytemuck::cast_slice_mut(elements), deadline)
    }
}

fn check_same_len(expected: usize, found: usize) -> Result<()> {
    if expected == found { Ok(()) } else { Err(Error::LengthMismatch { expected, found }) }
}
