//! The future of a download. It gives the values as they were at the call, however late it is polled.
//!
//! The call queues the first chunk, if there is room to stage it. The future borrows the source, so the rest can be read
//! later, a chunk at a time. But a graph writes with no borrow, so what a graph writes is all taken at the call: into more
//! chunks, or else into a copy on the device, or else, with room for neither, by a blocking download.

use std::pin::Pin;
use std::time::Duration;

use bytemuck::Pod;

use crate::buffer::{Buffer, Lien, PinnedBuffer, Readable, Region, View, as_one_operation};
use crate::capturing;
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::size::MIB;
use crate::stream::Stream;
use crate::timeline::Points;
use crate::wait::Deadline;
use crate::wait::reactor::{Line, stepping};

/// A future copies each chunk out within one poll, so these are smaller than a blocking download's.
const CHUNK: usize = 4 * MIB;

/// Ends when some GPU work has.
type Finished = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// Consecutive bytes of a download.
enum Part<'a> {
    /// Their copy to the host has been queued.
    Staged(Chunk),
    /// All that are left, which are still in the source. They can be read once the work before the call has finished.
    Borrowed(Lien<'a>, Finished),
    /// Likewise, in a copy on the device.
    Copied(Buffer<u8>, Finished),
    /// All that are left, on the host.
    Read(Vec<u8>),
}

struct Chunk {
    staging: PinnedBuffer<u8>,
    copied: Finished,
}

impl Chunk {
    fn queued(staging: PinnedBuffer<u8>) -> Self {
        Self { copied: Box::pin(staging.idle_for(Access::Read)), staging }
    }

    /// Puts its bytes at the start of `to`, and returns how many there are.
    async fn read_into(self, to: &mut [u8]) -> Result<usize> {
        self.copied.await?;
        Ok(put(self.staging.read_by(Deadline::Known)?, to))
    }
}

fn put(bytes: &[u8], to: &mut [u8]) -> usize {
    to[..bytes.len()].copy_from_slice(bytes);
    bytes.len()
}

impl Stream {
    /// As [`download`](Self::download), as a future. It gives the values as they are after the work queued before this call.
    /// Later work neither changes nor delays them.
    ///
    /// The call itself does not wait, unless a graph writes `from`, and neither pinned memory nor the device has room to keep
    /// a copy.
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
        let (len, parts) = (from.len(), self.start_download(Region::of(from)));
        async move {
            let (parts, mut elements, mut done) = (parts?, bytemuck::zeroed_vec::<T>(len), 0);
            for part in parts {
                let to = &mut bytemuck::cast_slice_mut::<T, u8>(&mut elements)[done..];
                done += match part {
                    Part::Staged(chunk) => chunk.read_into(to).await?,
                    Part::Borrowed(lien, ready) => self.read_through(&lien, ready, to).await?,
                    Part::Copied(copy, ready) => {
                        self.read_through(&Lien::on(Region::of(&copy), self)?, ready, to).await?
                    }
                    Part::Read(bytes) => put(&bytes, to),
                };
            }
            Ok(elements)
        }
    }

    #[track_caller]
    fn start_download<'a>(&self, from: Region<'a>) -> Result<Vec<Part<'a>>> {
        capturing::refuse("download_async")?;
        let (mut parts, mut rest, mut whole) = (Vec::new(), from, None);
        while rest.extent.bytes > 0 {
            let is_next_wanted = parts.is_empty() || !Lien::keeps_values(from);
            let staging = if is_next_wanted { self.staging_for_future(rest.extent.bytes)? } else { None };
            if whole.is_none() && staging.as_ref().is_none_or(|staging| staging.len() < rest.extent.bytes) {
                whole = Some(as_one_operation(self, &[from.read()])?);
            }
            let Some(mut staging) = staging else {
                parts.push(self.unstaged(rest)?);
                break;
            };
            self.copy(&View::<u8>::new(rest.slice::<u8>(..staging.len())?), &mut staging)?;
            rest = rest.slice::<u8>(staging.len()..)?;
            parts.push(Part::Staged(Chunk::queued(staging)));
        }
        Ok(parts)
    }

    /// The last part of a download, which has no chunk.
    #[track_caller]
    fn unstaged<'a>(&self, rest: Region<'a>) -> Result<Part<'a>> {
        let ready =
            |region: Region<'_>| self.prepare_for(region.read()).map(|at| Box::pin(Points::from(at).finished()));
        if Lien::keeps_values(rest) {
            return Ok(Part::Borrowed(Lien::on(rest, self)?, ready(rest)?));
        }
        let rest = View::<u8>::new(rest);
        match self.try_alloc::<u8>(rest.len()) {
            Ok(mut copy) => {
                self.copy(&rest, &mut copy)?;
                ready(Region::of(&copy)).map(|ready| Part::Copied(copy, ready))
            }
            Err(Error::OutOfMemory { .. }) => self.download(&rest).map(Part::Read),
            Err(error) => Err(error),
        }
    }

    fn staging_for_future(&self, bytes: usize) -> Result<Option<PinnedBuffer<u8>>> {
        let (device, bytes) = (self.device(), bytes.min(CHUNK));
        Ok(device.pinned_pool().stage_for_future(bytes)?.map(|piece| device.buffer_in(piece, bytes)))
    }

    /// Fills `to` once the source is `ready`, and returns its length. The copies go on the pool's stream, where later work on
    /// this one cannot delay them.
    async fn read_through(&self, lien: &Lien<'_>, ready: Finished, to: &mut [u8]) -> Result<usize> {
        ready.await?;
        let mut done = 0;
        while done < to.len() {
            let (stream, source, left) = (self.clone(), lien.source(), to.len() - done);
            let next_chunk = async move {
                let Some(mut staging) = stream.staging_for_future(left)? else { return Ok(None) };
                source.copy(&stream.aside()?, done, &mut staging).map(|()| Some(Chunk::queued(staging)))
            };
            done += match self.device().context().in_background(next_chunk).await? {
                Some(chunk) => chunk.read_into(&mut to[done..]).await?,
                None => put(&self.read_through_reserve(lien, done, left).await?, &mut to[done..]),
            };
        }
        Ok(done)
    }

    /// Up to `bytes` from `offset` on. The reactor empties the reserve itself, since this future may never be polled again.
    async fn read_through_reserve(&self, lien: &Lien<'_>, offset: usize, bytes: usize) -> Result<Vec<u8>> {
        let (stream, source) = (self.clone(), lien.source());
        let task = async move {
            let piece = stepping(|| stream.device().pinned_pool().reserve_for_future()).await?;
            let mut reserve = stream.device().buffer_in::<u8>(piece, bytes);
            source.copy(&stream.aside()?, offset, &mut reserve)?;
            stepping(|| match reserve.read_timeout(Duration::ZERO) {
                Err(Error::Timeout { .. }) => Ok(None),
                outcome => outcome.map(|bytes| Some(bytes.to_vec())),
            })
            .await
        };
        self.device().context().events().reactor.run(Some((Line::Reserve, (0, 0))), task)?.await
    }
}
