//! A block's way back, and the streams that it must wait for.

#![forbid(unsafe_code)]

use tidegate::{DeviceAddress, Stream};

use super::allocator::{Allocator, Receipt};
use super::books::Live;
use super::types::StreamName;
use crate::failure::Result;

impl Allocator {
    /// Notes that a stream of this device uses the block at `start`, which may be a peer's. PyTorch also calls it for
    /// memory that is not ours.
    pub fn record_stream(&self, start: DeviceAddress, name: StreamName) -> Result<()> {
        self.with_stream(name, |stream: &Stream| {
            for allocator in Self::opened() {
                let is_another =
                    |live: &&mut Live| live.block.kind.stream != name.handle || allocator.device != self.device;
                if let Some(live) = allocator.books().live.get_mut(&start).filter(is_another) {
                    live.recorded.insert(stream);
                    if !live.recorded_names.contains(&name) {
                        live.recorded_names.push(name);
                    }
                }
            }
            Ok(())
        })
    }

    /// Frees a block of any device.
    #[inline]
    pub fn free(start: DeviceAddress) -> Option<Receipt> {
        for allocator in Self::opened() {
            let mut books = allocator.books();
            let Some(live) = books.live.remove(&start) else { continue };
            let memory = live.block.memory;
            let (recorded, receipt) = (books.free(live), Receipt::new(&books, memory));
            drop(books);
            recorded.into_iter().for_each(Self::mark);
            return Some(receipt);
        }
        None
    }
}
