//! Copies between two buffers, wherever each is.

use crate::buffer::{Region, View, ViewMut, as_one_operation};
use crate::builtin::table::{Builtins, vectors, whole_card};
use crate::error::Result;
use crate::graph::Route;
use crate::size::MIB;
use crate::stream::Stream;

const RELAY_CHUNK: usize = 16 * MIB;

/// `to` must be writable, as long as `from`, and apart from it.
#[track_caller]
pub fn copy(stream: &Stream, from: Region<'_>, to: Region<'_>) -> Result<()> {
    let (from, to, context) = (from.up_to_date(), to.up_to_date(), stream.device().context());
    context.check_peer(from.place.device)?;
    context.check_peer(to.place.device)?;
    if from.extent.bytes == 0 {
        return Ok(());
    }
    if from.place.on_host && to.place.on_host {
        return within_host(stream, from, to);
    }
    if !(from.open_to(context)? & to.open_to(context)?) {
        // The driver relays a copy between two devices, but not in a graph, and no other copy.
        stream.uncaptured("copy, between devices that cannot reach each other")?;
        if from.place.on_host || to.place.on_host {
            return relay(stream, from, to);
        }
    }
    // SAFETY: the callers have compared the lengths, and their borrows keep the two apart.
    unsafe { Route::copy(stream, from, to) }
}

/// Copies by way of the stream's own device.
#[track_caller]
fn relay(stream: &Stream, from: Region<'_>, to: Region<'_>) -> Result<()> {
    let _whole = as_one_operation(stream, &[from.read(), to.write()])?;
    for start in (0..from.extent.bytes).step_by(RELAY_CHUNK) {
        let range = start..from.extent.bytes.min(start + RELAY_CHUNK);
        let between = stream.alloc_scratch::<u8>(range.len())?;
        copy(stream, from.slice::<u8>(range.clone())?, Region::of(&between))?;
        copy(stream, Region::of(&between), to.slice::<u8>(range)?)?;
    }
    Ok(())
}

/// The driver would make the host wait for this copy, so a kernel does it.
#[track_caller]
fn within_host(stream: &Stream, mut from: Region<'_>, mut to: Region<'_>) -> Result<()> {
    // Every peer device can reach pinned memory, whichever pinned it.
    (from.place.device, to.place.device) = (stream.device().id(), stream.device().id());
    let (kernel, config) = (&Builtins::of(stream.device()).copy, whole_card(stream.device().info(), vectors(from)));
    stream.launch(kernel, config, (&View::<u8>::new(from), &mut ViewMut::<u8>::new(to)))
}
