//! Copies that the host does not wait for.

use bytemuck::Pod;

use super::past_cache::copy_past_cache;
use crate::buffer::{Buffer, Readable, Region, Route, View, ViewMut, Writable, as_one_operation};
use crate::builtin::table::{Builtins, vectors, whole_card};
use crate::capturing;
use crate::driver::Work;
use crate::error::{Error, Result};
use crate::graph::Visibility;
use crate::size::{KIB, MIB};
use crate::stream::Stream;
use crate::wait::Deadline;

/// Ordinary memory is copied through pinned chunks of at most this size.
const UPLOAD_CHUNK: usize = 2 * MIB;

const RELAY_CHUNK: usize = 16 * MIB;

/// An upload's last bytes are copied in ever smaller slices, down to this, so that little is left to do when it returns.
const SMALLEST_SLICE: usize = 256 * KIB;

impl Stream {
    /// Queues a copy between two pieces of memory of the same length. Either may be on this device, on
    /// another, or pinned.
    #[track_caller]
    pub fn copy<T: Pod>(&self, from: &impl Readable<T>, to: &mut impl Writable<T>) -> Result<()> {
        if from.len() != to.len() {
            return Err(Error::LengthMismatch { expected: from.len(), found: to.len() });
        }
        let (from, to, context) = (Region::of(from), Region::of(to), self.device().context());
        context.check_peer(from.place.device)?;
        context.check_peer(to.place.device)?;
        let bytes = from.extent.bytes;
        if bytes == 0 {
            return Ok(());
        }
        if from.place.on_host && to.place.on_host {
            return self.copy_within_host(from, to);
        }
        if !(from.open_to(context)? & to.open_to(context)?) {
            // The driver relays a copy between two devices, but not in a graph, and no other copy.
            capturing::refuse("copy, between devices that cannot reach each other")?;
            if from.place.on_host || to.place.on_host {
                return self.copy_by_way_of_this_device(from, to);
            }
        }
        let route = Route::of(self, &[from.read(), to.write()], Visibility::Clear, |_| Ok(()))?;
        let (from, to) = (from.up_to_date(), to.up_to_date());
        let work = Work::Copy { from: from.location(0), to: to.location(0), bytes };
        // SAFETY: both regions have `bytes`, and the borrows keep them apart.
        unsafe { route.submit(&[from.read(), to.write()], work) }
    }

    #[track_caller]
    fn copy_by_way_of_this_device(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        let _whole = as_one_operation(self, &[from.read(), to.write()])?;
        for start in (0..from.extent.bytes).step_by(RELAY_CHUNK) {
            let range = start..from.extent.bytes.min(start + RELAY_CHUNK);
            let relay = self.alloc_copy(&View::<u8>::new(from.slice::<u8>(range.clone())?))?;
            self.copy(&relay, &mut ViewMut::new(to.slice::<u8>(range)?))?;
        }
        Ok(())
    }

    /// The driver would make the host wait for this copy, so a kernel does it.
    #[track_caller]
    fn copy_within_host(&self, mut from: Region<'_>, mut to: Region<'_>) -> Result<()> {
        // Every peer device can reach pinned memory, whichever pinned it.
        (from.place.device, to.place.device) = (self.device().id(), self.device().id());
        let (kernel, config) = (&Builtins::of(self.device()).copy, whole_card(self.device().info(), vectors(from)));
        self.launch(kernel, config, (&View::<u8>::new(from), &mut ViewMut::<u8>::new(to)))
    }

    /// Allocates a buffer, and queues a copy of `from` into it.
    #[track_caller]
    pub fn alloc_copy<T: Pod>(&self, from: &impl Readable<T>) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(from.len())?;
        self.copy(from, &mut buffer).map(|()| buffer)
    }

    /// Allocates a buffer, and queues a copy of `elements` into it, as [`upload_into`](Self::upload_into) does.
    #[track_caller]
    pub fn upload<T: Pod>(&self, elements: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(elements.len())?;
        self.upload_into(elements, &mut buffer).map(|()| buffer)
    }

    /// Queues a copy from ordinary host memory. The elements are first copied to pinned memory, so they
    /// may change as soon as it returns.
    ///
    /// It does not wait for the GPU, unless the copies in flight fill the [bound on staging](crate::PinnedStats::staging_bound_bytes)
    /// or the pinned pool's [limit](crate::PinnedPool::set_limit). Even then, it waits at most for the work that it must follow.
    #[track_caller]
    pub fn upload_into<T: Pod>(&self, elements: &[T], to: &mut impl Writable<T>) -> Result<()> {
        if elements.len() != to.len() {
            return Err(Error::LengthMismatch { expected: elements.len(), found: to.len() });
        }
        let (bytes, to, mut done) = (bytemuck::cast_slice::<T, u8>(elements), Region::of(to), 0);
        if capturing::is_on() {
            return self.capture_upload(bytes, &mut ViewMut::new(to));
        }
        let _whole = (bytes.len() > SMALLEST_SLICE).then(|| as_one_operation(self, &[to.write()])).transpose()?;
        while done < bytes.len() {
            let (chunk, copier) = self.staging(UPLOAD_CHUNK.min(bytes.len() - done), to.write(), Deadline::Never)?;
            let mut chunk = Some(chunk);
            while let Some(mut slice) = chunk.take() {
                let half = ((bytes.len() - done) / 2).next_multiple_of(SMALLEST_SLICE);
                if (1..slice.len().saturating_sub(SMALLEST_SLICE / 2)).contains(&half) {
                    chunk = Some(slice.split_off(half)?);
                }
                let range = done..done + slice.len();
                copy_past_cache(&bytes[range.clone()], slice.write()?);
                copier.copy(to.slice::<u8>(range)?, &mut slice)?;
                done += slice.len();
            }
        }
        Ok(())
    }

    /// The graph keeps the bytes, and copies them again at each replay. If they cannot be pinned, it keeps them on the device.
    #[track_caller]
    fn capture_upload(&self, bytes: &[u8], to: &mut ViewMut<'_, u8>) -> Result<()> {
        match self.device().alloc_pinned(bytes.len()) {
            Ok(mut kept) => {
                kept.write()?.copy_from_slice(bytes);
                self.copy(&kept, to)
            }
            Err(Error::OutOfPinnedMemory { .. }) => {
                let at_once = capturing::suspend();
                let kept = self.upload(bytes)?;
                drop(at_once);
                self.copy(&kept, to)
            }
            Err(error) => Err(error),
        }
    }
}
