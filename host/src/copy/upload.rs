//! Copies from ordinary host memory, which go through pinned chunks that the host does not wait for.

use super::buffers::copy;
use super::non_temporal;
use super::staging::stage;
use crate::buffer::{Region, as_one_operation};
use crate::error::{Error, Result};
use crate::size::{KIB, MIB};
use crate::stream::{Stream, capturing};
use crate::wait::Deadline;

const CHUNK: usize = 2 * MIB;

/// An upload's last bytes are copied in ever smaller slices, down to this, so that little is left to do when it returns.
const SMALLEST_SLICE: usize = 256 * KIB;

/// `to` must be writable, and as long as `bytes`.
#[track_caller]
pub fn upload(stream: &Stream, bytes: &[u8], to: Region<'_>) -> Result<()> {
    stream.device().enter()?;
    if capturing::is_on() {
        return capture(stream, bytes, to);
    } else if stream.queue().is_driver_captured()? {
        let _capture = stream.device().context().note_foreign_capture();
        return capture(stream, bytes, to);
    }
    let _whole = (bytes.len() > SMALLEST_SLICE).then(|| as_one_operation(stream, &[to.write()])).transpose()?;
    let mut done = 0;
    while done < bytes.len() {
        let (chunk, copier) = stage(stream, CHUNK.min(bytes.len() - done), to.write(), Deadline::Never)?;
        let mut chunk = Some(chunk);
        while let Some(mut slice) = chunk.take() {
            let half = ((bytes.len() - done) / 2).next_multiple_of(SMALLEST_SLICE);
            if (1..slice.len().saturating_sub(SMALLEST_SLICE / 2)).contains(&half) {
                chunk = Some(slice.split_off(half)?);
            }
            let range = done..done + slice.len();
            non_temporal::copy(&bytes[range.clone()], slice.write()?);
            copier.copy(to.slice::<u8>(range)?, &mut slice)?;
            done += slice.len();
        }
    }
    Ok(())
}

/// The graph keeps the bytes, and copies them again at each replay. If they cannot be pinned, it keeps them on the device.
#[track_caller]
fn capture(stream: &Stream, bytes: &[u8], to: Region<'_>) -> Result<()> {
    match stream.device().alloc_pinned(bytes.len()) {
        Ok(mut kept) => {
            kept.write()?.copy_from_slice(bytes);
            copy(stream, Region::of(&kept), to)
        }
        Err(Error::OutOfPinnedMemory { .. }) => {
            let kept = {
                let now = stream.at_once()?;
                now.finish(now.upload(bytes)?)?
            };
            copy(stream, Region::of(&kept), to)
        }
        Err(error) => Err(error),
    }
}
