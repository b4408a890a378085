//! A stand-in for another library, on either kind of device.

use cudarc::driver::result;
use tidegate::{Readable, Result, Stream, Writable};

/// Copies `from` to the start of `to`, and leaves the rest of that as it was.
pub fn library_copy(stream: &Stream, from: &impl Readable<u32>, to: &mut impl Writable<u32>) -> Result<()> {
    let len = from.len();
    assert!(len <= to.len());
    stream.borrow_raw(|scope| {
        let (from, to) = (scope.read(from)?, scope.write(to)?);
        if !stream.device().id().is_simulated() {
            // SAFETY: the work is on the scope's stream, and stays within what was borrowed.
            unsafe { result::memcpy_dtod_async(to.get(), from.get(), 4 * len, scope.stream().as_ptr().cast()) }
                .unwrap();
        }
        scope.simulate(move |memory| memory.write::<u32>(to)[..len].copy_from_slice(memory.read(from)))
    })
}
