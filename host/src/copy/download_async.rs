//! The future of a download. It gives the values as they were at the call, however late it is polled.
//!
//! The call queues the first chunk, if there is room to stage it. The future borrows the source, so the rest can be read
//! later, a chunk at a time. But a graph writes with no borrow, and a memory group sleeps with none, so such memory is all taken
//! at the call: into more chunks, or else into a copy on the device, or else, with room for neither, by a blocking download.

use std::pin::Pin;

use super::buffers::copy;
use super::download::download;
use super::staging::{pool_stream, prepare_for};
use crate::buffer::{Buffer, PendingRead, PinnedBuffer, Region, as_one_operation};
use crate::driver::Access;
use crate::error::{Error, Result};
use crate::size::MIB;
use crate::stream::{Stream, grouping};
use crate::timeline::Points;
use crate::wait::reactor::{Sequence, stepping};
use crate::wait::{Deadline, Wait};

/// A future copies each chunk out within one poll, so these are smaller than a blocking download's.
const CHUNK: usize = 4 * MIB;

/// Ends when some GPU work has.
type Finished = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

pub struct Download<'a> {
    stream: &'a Stream,
    /// The first bytes, whose copies to the host have been queued.
    staged: Vec<Chunk>,
    rest: Option<Rest<'a>>,
}

/// Where the rest of a download is.
enum Rest<'a> {
    /// Still in the source. It can be read once the work before the call has finished.
    Borrowed(PendingRead<'a>, Finished),
    /// Likewise, in a copy on the device.
    Copied(Buffer<u8>, Finished),
    OnHost(Vec<u8>),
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

impl<'a> Download<'a> {
    #[track_caller]
    pub fn start(stream: &'a Stream, from: Region<'a>) -> Result<Self> {
        stream.uncaptured("download_async")?;
        let (mut staged, mut rest, mut whole) = (Vec::new(), from, None);
        while rest.extent.bytes > 0 {
            let is_next_wanted = staged.is_empty() || !PendingRead::keeps_values(from);
            let staging = if is_next_wanted { try_stage(stream, rest.extent.bytes)? } else { None };
            if whole.is_none() && staging.as_ref().is_none_or(|staging| staging.len() < rest.extent.bytes) {
                whole = Some(as_one_operation(stream, &[from.read()])?);
            }
            let Some(staging) = staging else {
                return Ok(Self { stream, staged, rest: Some(Rest::keep(stream, rest)?) });
            };
            copy(stream, rest.slice::<u8>(..staging.len())?, Region::of(&staging))?;
            rest = rest.slice::<u8>(staging.len()..)?;
            staged.push(Chunk::queued(staging));
        }
        Ok(Self { stream, staged, rest: None })
    }

    /// `to` must be as long as the source.
    pub async fn finish(self, to: &mut [u8]) -> Result<()> {
        let (stream, mut done) = (self.stream, 0);
        for chunk in self.staged {
            done += chunk.read_into(&mut to[done..]).await?;
        }
        let to = &mut to[done..];
        match self.rest {
            Some(Rest::Borrowed(read, ready)) => read_later(stream, &read, ready, to).await?,
            Some(Rest::Copied(kept, ready)) => {
                read_later(stream, &PendingRead::of(Region::of(&kept), stream)?, ready, to).await?;
            }
            Some(Rest::OnHost(bytes)) => to.copy_from_slice(&bytes),
            None => {}
        }
        Ok(())
    }
}

impl<'a> Rest<'a> {
    #[track_caller]
    fn keep(stream: &Stream, rest: Region<'a>) -> Result<Self> {
        let ready = |region: Region<'_>| {
            prepare_for(stream, region.read()).map(|at| Box::pin(Points::from(at).finished(Wait::Awaited)))
        };
        if PendingRead::keeps_values(rest) {
            return Ok(Self::Borrowed(PendingRead::of(rest, stream)?, ready(rest)?));
        }
        let _outside_groups = grouping::suspend();
        match stream.try_alloc::<u8>(rest.extent.bytes) {
            Ok(kept) => {
                copy(stream, rest, Region::of(&kept))?;
                ready(Region::of(&kept)).map(|ready| Self::Copied(kept, ready))
            }
            Err(Error::OutOfMemory { .. }) => {
                let mut bytes = vec![0; rest.extent.bytes];
                download(stream, rest, &mut bytes, Deadline::Never).map(|()| Self::OnHost(bytes))
            }
            Err(error) => Err(error),
        }
    }
}

fn try_stage(stream: &Stream, bytes: usize) -> Result<Option<PinnedBuffer<u8>>> {
    let (device, bytes) = (stream.device(), bytes.min(CHUNK));
    Ok(device.pinned_pool().stage_for_future(bytes)?.map(|piece| PinnedBuffer::in_piece(device, piece, bytes)))
}

/// Fills `to` once the source is `ready`. The copies go on the pool's stream, where later work on `stream` cannot delay them.
async fn read_later(stream: &Stream, read: &PendingRead<'_>, ready: Finished, to: &mut [u8]) -> Result<()> {
    ready.await?;
    let mut done = 0;
    while done < to.len() {
        let (own, source, left) = (stream.clone(), read.source(), to.len() - done);
        let next_chunk = move || {
            let Some(mut staging) = try_stage(&own, left)? else { return Ok(None) };
            source.copy(&pool_stream(&own)?, done, &mut staging).map(|()| Some(Chunk::queued(staging)))
        };
        done += match Wait::Awaited.call(stream.device().context().reactor(), next_chunk).await? {
            Some(chunk) => chunk.read_into(&mut to[done..]).await?,
            None => put(&read_through_reserve(stream, read, done, left).await?, &mut to[done..]),
        };
    }
    Ok(())
}

/// Up to `bytes` from `offset` on. The reactor empties the reserve itself, since this future may never be polled again.
async fn read_through_reserve(stream: &Stream, read: &PendingRead<'_>, offset: usize, bytes: usize) -> Result<Vec<u8>> {
    let (reactor, stream, source) = (stream.device().context().reactor(), stream.clone(), read.source());
    let task = async move {
        let piece = stepping(|| stream.device().pinned_pool().reserve_for_future()).await?;
        let mut reserve = PinnedBuffer::<u8>::in_piece(stream.device(), piece, bytes);
        source.copy(&pool_stream(&stream)?, offset, &mut reserve)?;
        stepping(|| match reserve.read_by(Deadline::now()) {
            Err(Error::Timeout { .. }) => Ok(None),
            outcome => outcome.map(|bytes| Some(bytes.to_vec())),
        })
        .await
    };
    reactor.run(Some((Sequence::Reserve, (0, 0))), task)?.await
}
