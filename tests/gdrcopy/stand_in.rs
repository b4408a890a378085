//! A stand-in for `libgdrapi.so.2`, over the simulated device, whose memory is the host's.
//!
//! Pinning puts shared pages under the device addresses, and mapping shows the same pages at another
//! address. It aborts on whatever `gdrapi.h` forbids, and counts what it is asked.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_ulong};
use std::sync::Mutex;

unsafe extern "C" {
    fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    fn ftruncate(file: c_int, bytes: usize) -> c_int;
    fn mmap(at: usize, bytes: usize, protection: c_int, flags: c_int, file: c_int, offset: usize) -> usize;
    fn munmap(at: usize, bytes: usize) -> c_int;
    fn close(file: c_int) -> c_int;
}

const READ_WRITE: c_int = 3;
const SHARED: c_int = 1;
const FIXED: c_int = 0x10;
const EINVAL: c_int = 22;
const PAGE: usize = 64 << 10;
const USING_DMA_BUF: c_int = 3;
const CONNECTION: usize = 0xc0;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handle(c_ulong);

struct Pin {
    bytes: usize,
    window: Option<usize>,
}

struct State {
    /// By the file behind each, which is also its handle.
    pins: BTreeMap<c_ulong, Pin>,
    connections: usize,
    copies: usize,
    /// Which step fails: 1 opening, 2 pinning, 3 mapping.
    failing: u32,
    /// What that step returns.
    status: c_int,
    /// Which library this is: 0 is 2.5, 1 is 2.6 with its kernel module, and 2 is 2.6 without.
    kind: u32,
}

static STATE: Mutex<State> =
    Mutex::new(State { pins: BTreeMap::new(), connections: 0, copies: 0, failing: 0, status: 0, kind: 0 });

#[unsafe(no_mangle)]
extern "C" fn stand_in_fail(kind: u32, step: u32, status: c_int) {
    let mut state = STATE.lock().unwrap();
    (state.kind, state.failing, state.status) = (kind, step, status);
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_counts(counts: &mut [usize; 3]) {
    let state = STATE.lock().unwrap();
    *counts = [state.connections, state.pins.len(), state.copies];
}

#[unsafe(no_mangle)]
extern "C" fn gdr_open() -> usize {
    let mut state = STATE.lock().unwrap();
    if state.failing == 1 {
        return 0;
    }
    state.connections += 1;
    CONNECTION
}

#[unsafe(no_mangle)]
extern "C" fn gdr_close(connection: usize) -> c_int {
    assert_eq!(connection, CONNECTION);
    STATE.lock().unwrap().connections -= 1;
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_get_attribute(connection: usize, attribute: c_int, value: &mut c_int) -> c_int {
    assert_eq!((connection, attribute), (CONNECTION, USING_DMA_BUF));
    match STATE.lock().unwrap().kind {
        0 => return EINVAL,
        kind => *value = c_int::from(kind == 2),
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_pin_buffer(connection: usize, at: c_ulong, bytes: usize, token: u64, space: u32, handle: &mut Handle) -> c_int {
    assert_eq!((connection, at as usize % PAGE, bytes % PAGE, token, space), (CONNECTION, 0, 0, 0, 0));
    let mut state = STATE.lock().unwrap();
    if state.failing == 2 {
        return state.status;
    }
    // SAFETY: the pages replaced are a new allocation's, which nothing has used.
    unsafe {
        let file = memfd_create(c"gdr".as_ptr(), 0);
        assert_eq!((ftruncate(file, bytes), mmap(at as usize, bytes, READ_WRITE, SHARED | FIXED, file, 0)), (0, at as usize));
        *handle = Handle(file as c_ulong);
    }
    state.pins.insert(handle.0, Pin { bytes, window: None });
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_unpin_buffer(_: usize, handle: Handle) -> c_int {
    assert!(STATE.lock().unwrap().pins.remove(&handle.0).unwrap().window.is_none(), "unmap comes first");
    // SAFETY: the file is the pin's.
    unsafe { close(handle.0 as c_int) }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_map(_: usize, handle: Handle, window: &mut usize, bytes: usize) -> c_int {
    let mut state = STATE.lock().unwrap();
    if state.failing == 3 {
        return state.status;
    }
    let pin = state.pins.get_mut(&handle.0).unwrap();
    assert_eq!(bytes, pin.bytes);
    // SAFETY: the kernel picks an unused address.
    *window = unsafe { mmap(0, bytes, READ_WRITE, SHARED, handle.0 as c_int, 0) };
    pin.window = Some(*window);
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_unmap(_: usize, handle: Handle, window: usize, bytes: usize) -> c_int {
    assert_eq!(STATE.lock().unwrap().pins.get_mut(&handle.0).unwrap().window.take(), Some(window));
    // SAFETY: it is the pin's window.
    unsafe { munmap(window, bytes) }
}

fn copy(handle: Handle, mapped: usize, from: *const u8, to: *mut u8, bytes: usize) -> c_int {
    let mut state = STATE.lock().unwrap();
    let pin = &state.pins[&handle.0];
    assert!(pin.window.is_some_and(|window| window <= mapped && mapped + bytes <= window + pin.bytes));
    state.copies += 1;
    // SAFETY: one end is in the window, and the caller vouches for the other.
    unsafe { from.copy_to(to, bytes) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_copy_to_mapping(handle: Handle, mapped: *mut u8, host: *const u8, bytes: usize) -> c_int {
    copy(handle, mapped.addr(), host, mapped, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn gdr_copy_from_mapping(handle: Handle, host: *mut u8, mapped: *const u8, bytes: usize) -> c_int {
    copy(handle, mapped.addr(), mapped, host, bytes)
}
