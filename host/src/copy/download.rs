//! Copies to ordinary host memory, which go through pinned chunks and wait for each.

use super::staging::stage;
use crate::buffer::{Region, as_one_operation};
use crate::error::Result;
use crate::size::MIB;
use crate::stream::Stream;
use crate::wait::Deadline;

const CHUNK: usize = 16 * MIB;

/// `bytes` must be as long as `from`.
#[track_caller]
pub fn download(stream: &Stream, from: Region<'_>, bytes: &mut [u8], deadline: Deadline) -> Result<()> {
    let (mut done, mut whole) = (0, None);
    while done < bytes.len() {
        let (mut chunk, copier) = stage(stream, CHUNK.min(bytes.len() - done), from.read(), deadline)?;
        let range = done..done + chunk.len();
        if whole.is_none() && range.end < bytes.len() {
            whole = Some(as_one_operation(stream, &[from.read()])?);
        }
        copier.copy(from.slice::<u8>(range.clone())?, &mut chunk)?;
        bytes[range].copy_from_slice(chunk.read_by(deadline)?);
        done += chunk.len();
    }
    Ok(())
}
