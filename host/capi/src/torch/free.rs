//! A block's way back, and the streams that it must wait for.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use tidegate::__private::Streams;
use tidegate::{DeviceAddress, Stream};

use super::allocator::{Allocator, Receipt};
use super::books::{Books, Live};
use super::types::{StreamName, default_stream};
use crate::failure::Result;

/// Gives the calling thread's stream on a device.
pub type CurrentStream = extern "C" fn(c_int) -> StreamName;

impl Allocator {
    /// Notes that a stream of this device uses the block at `start`, which may be a peer's. PyTorch also calls it for
    /// memory that is not ours.
    pub fn record_stream(&self, start: DeviceAddress, name: StreamName) -> Result<()> {
        self.with_stream(name, |stream: &Stream| {
            for allocator in Self::opened() {
                let is_another =
                    |live: &&mut Live| live.block.kind.stream != name.handle || allocator.device != self.device;
                if let Some(live) = allocator.books().live.get_mut(&start).filter(is_another) {
                    live.others.insert(stream);
                    if !name.is_lasting && live.external.iter().all(|known| known.handle != name.handle) {
                        live.external = live.external.iter().copied().chain([name]).collect();
                    }
                }
            }
            Ok(())
        })
    }

    /// Frees a block of any device.
    #[inline]
    pub fn free(start: DeviceAddress, current: CurrentStream) -> Option<Receipt> {
        for allocator in Self::opened() {
            let mut books = allocator.books();
            let Some(live) = books.live.remove(&start) else { continue };
            let memory = live.block.memory;
            if live.block.kind.stream == default_stream() && live.external.is_empty() {
                books.free(live, &Streams::default());
                return Some(Receipt::new(&books, memory));
            }
            let (to_mark, receipt) =
                (allocator.free_among_streams(&mut books, live, current), Receipt::new(&books, memory));
            drop(books);
            to_mark.into_iter().for_each(Self::mark);
            return Some(receipt);
        }
        None
    }

    /// Returns the other libraries' streams that the block waits for, as far as PyTorch needs them to be alive now.
    ///
    /// PyTorch's own allocator gives a block only to the stream that allocated it. So programs make a tensor on a side
    /// stream, use it on their main one, and record nothing. That is the current stream, or else the default one.
    fn free_among_streams(&self, books: &mut Books, mut live: Live, current: CurrentStream) -> Vec<StreamName> {
        let (home, current) = (live.block.kind.stream, current(books.device));
        let (mut to_mark, mut suspected) = (Vec::from(std::mem::take(&mut live.external)), Streams::default());
        if live.piece.is_some() && home != default_stream() {
            suspected.insert(books.streams[&default_stream()]);
            match self.lasting(books, current) {
                Some(stream) if current.handle != home => suspected.insert(stream),
                None if current.handle == home => to_mark.push(current),
                _ => {}
            }
        }
        books.free(live, &suspected);
        to_mark
    }
}
