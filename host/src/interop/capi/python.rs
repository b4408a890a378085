//! What the Python package's extension needs.

use std::any::Any;

use crate::driver::RawStream;
use crate::error::Result;
use crate::interop::transient::transient_stream;
use crate::stream::{Device, Stream};
use crate::timeline::ForeignGraph;

/// One stream for all that ever have this handle, captured or not. It asks the driver nothing.
///
/// # Safety
/// Whenever it is given work, `raw` must be a live stream of this device. No buffer may be used on it in two calls, since those may be
/// on two streams.
pub unsafe fn stream_by_handle(device: &Device, raw: RawStream) -> Stream {
    // SAFETY: the contract is the same.
    unsafe { transient_stream(device, raw, None) }
}

/// Fails if the device has faulted.
pub fn check_health(device: &Device) -> Result<()> {
    device.enter()?.driver().check_health()
}

/// If another library is capturing the stream, keeps `needed` for as long as that graph lives.
pub fn keep_if_captured(stream: &Stream, needed: impl Any + Send) -> Result<()> {
    match stream.queue().is_driver_captured()? {
        true => ForeignGraph::of(stream.queue()).map(|graph| graph.keep(needed)),
        false => Ok(()),
    }
}
