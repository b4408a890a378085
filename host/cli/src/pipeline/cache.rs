//! What the cache holds, and the check of a copy of it.

use anyhow::{Result, bail};
use tidegate::PinnedBuffer;

/// What both ends hold before a run. No layer writes it, so a copy that is early or missing shows.
pub const POISON: u8 = 0;

/// What `layer` writes to each of its bytes.
pub fn value_of(layer: usize) -> u8 {
    POISON + 1 + (layer % usize::from(u8::MAX)) as u8
}

pub fn poison(exported: &mut [PinnedBuffer<u8>]) -> tidegate::Result<()> {
    exported.iter_mut().try_for_each(|layer| layer.write().map(|bytes| bytes.fill(POISON)))
}

/// `run` names the run that made the copy.
pub fn check(exported: &[PinnedBuffer<u8>], run: &str) -> Result<()> {
    for (layer, exported) in exported.iter().enumerate() {
        let (bytes, expected) = (exported.read()?, value_of(layer));
        if let Some(offset) = first_other_than(expected, bytes) {
            bail!("the {run} run exported layer {layer} wrongly: byte {offset} is {}, not {expected}", bytes[offset]);
        }
    }
    Ok(())
}

/// Compares a page at a time, which is `memcmp` and so is fast in any build.
fn first_other_than(value: u8, bytes: &[u8]) -> Option<usize> {
    let page = [value; 4096];
    let start = page.len() * bytes.chunks(page.len()).position(|chunk| *chunk != page[..chunk.len()])?;
    bytes[start..].iter().position(|&byte| byte != value).map(|offset| start + offset)
}
