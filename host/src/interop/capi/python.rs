//! What the Python package's extension needs.

use std::any::Any;

use crate::error::Result;
use crate::stream::{Device, Stream};
use crate::timeline::ForeignGraph;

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
