//! Lets `../allocators.cpp` time [`Buffer`] with the loop, streams and sizes that it gives every other allocator.
//!
//! The harness keeps each buffer by value, in a slot of its own, as a Rust program would. A failure ends the process.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use tidegate::{Buffer, Device, DeviceAddress, RawStream, Stream};

type Slot = MaybeUninit<Buffer<u8>>;

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cuda(0).unwrap());

#[unsafe(no_mangle)]
extern "C" fn buffer_slot_bytes() -> usize {
    size_of::<Slot>()
}

/// The harness never destroys its streams.
#[unsafe(no_mangle)]
unsafe extern "C" fn buffer_adopt(stream: *mut c_void) -> Box<Stream> {
    // SAFETY: the contract is the same.
    Box::new(unsafe { DEVICE.adopt_stream(RawStream::from_ptr(stream)) }.unwrap())
}

#[unsafe(no_mangle)]
extern "C" fn buffer_alloc(slot: &mut Slot, bytes: usize, stream: &Stream) -> DeviceAddress {
    slot.write(stream.alloc(bytes).unwrap()).address()
}

#[unsafe(no_mangle)]
extern "C" fn buffer_record_stream(buffer: &Buffer<u8>, stream: &Stream) {
    buffer.record_stream(stream).unwrap();
}

/// The slot must be full.
#[unsafe(no_mangle)]
unsafe extern "C" fn buffer_free(slot: &mut Slot) {
    // SAFETY: the contract is the same.
    unsafe { slot.assume_init_drop() }
}
