//! Sharing streams and memory with cust.

use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use cust::memory::{DeviceBuffer, DeviceCopy};
use cust::sys::CUstream;

use super::raw_scope::RawScope;
use crate::buffer::Buffer;
use crate::driver::RawStream;
use crate::error::{Error, Refused, Result};
use crate::id::DeviceAddress;
use crate::stream::{Device, Stream};

/// # Working with cust
impl Device {
    /// As [`adopt_stream`](Self::adopt_stream), and keeps the stream alive.
    pub fn adopt_cust_stream(&self, stream: Arc<cust::stream::Stream>) -> Result<Stream> {
        super::refuse_simulated(self.id(), "cust")?;
        // SAFETY: the stream lives as long as its owner.
        unsafe { self.adopt_with_owner(RawStream::from_ptr(stream.as_inner().cast()), stream) }
    }
}

/// # Working with cust
impl Stream {
    /// Makes a buffer of cust's one of ours, with no copy. It is taken to be ready after the work that is queued so far on this stream
    /// and on the default one, where all of cust's safe calls work. It is freed as [`Source::Plain`](crate::Source::Plain) memory is.
    pub fn adopt_cust_buffer<T: Pod + DeviceCopy>(
        &self,
        buffer: DeviceBuffer<T>,
    ) -> Result<Buffer<T>, Refused<DeviceBuffer<T>>> {
        let start = DeviceAddress::new(buffer.as_device_ptr().as_raw());
        let device = self.device();
        let check = || {
            super::refuse_simulated(device.id(), "cust")?;
            match buffer.is_empty() || device.enter()?.driver().owns_memory(start)? {
                true => Ok(()),
                false => Err(Error::invalid(format!("the buffer is not in the primary context of {}", device.id()))),
            }
        };
        if let Err(error) = check() {
            return Err(Refused::new(error, buffer));
        }
        let inherited = [self, &device.default_stream()].map(|stream| stream.queue().tail()).into_iter().collect();
        // SAFETY: cust has given it up, and it is in our context.
        Ok(unsafe { super::adopted::take_over(self, start, ManuallyDrop::new(buffer).len(), inherited) })
    }
}

impl RawScope<'_> {
    /// The scope's stream, for cust's launches and copies. It fails on the simulated device.
    pub fn cust_stream(&self) -> Result<impl Deref<Target = cust::stream::Stream>> {
        struct Lent(ManuallyDrop<cust::stream::Stream>);

        impl Deref for Lent {
            type Target = cust::stream::Stream;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        super::refuse_simulated(self.queue.context().info().id, "cust")?;
        let handle: CUstream = self.stream().as_ptr().cast();
        // SAFETY: cust cannot wrap a handle, but that is its stream's one field, and `transmute` checks that there is room for no other.
        Ok(Lent(ManuallyDrop::new(unsafe { mem::transmute::<CUstream, cust::stream::Stream>(handle) })))
    }
}
