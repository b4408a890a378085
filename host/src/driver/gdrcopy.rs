//! GDRCopy, which maps device memory into the CPU's address space. It is loaded at run time, and
//! declared here after version 2 of its `gdrapi.h`.
//!
//! The library works through its kernel module, `gdrdrv`. From 2.6 it falls back to a dma-buf that the
//! CUDA driver exports, and then needs no module.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use libloading::Library;

use super::handles::{Extent, HostMapping};
use crate::error::{Error, Result};
use crate::id::HostAddress;

const LIBRARY: &str = "libgdrapi.so.2";

/// GDRCopy pins whole GPU pages of this size.
pub const PAGE: usize = 64 << 10;

/// `GDR_ATTR_USING_DMA_BUF_MMAP`, which versions before 2.6 refuse.
const USING_DMA_BUF: c_int = 3;

/// `gdr_t`, a pointer that only the library looks behind.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
struct Connection(usize);

/// `gdr_mh_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Pin(c_ulong);

#[derive(Debug)]
struct Api {
    close: unsafe extern "C" fn(Connection) -> c_int,
    pin_buffer: unsafe extern "C" fn(Connection, c_ulong, usize, u64, u32, *mut Pin) -> c_int,
    unpin_buffer: unsafe extern "C" fn(Connection, Pin) -> c_int,
    map: unsafe extern "C" fn(Connection, Pin, *mut *mut c_void, usize) -> c_int,
    unmap: unsafe extern "C" fn(Connection, Pin, *mut c_void, usize) -> c_int,
    copy_to_mapping: unsafe extern "C" fn(Pin, *mut u8, *const u8, usize) -> c_int,
    copy_from_mapping: unsafe extern "C" fn(Pin, *mut u8, *const u8, usize) -> c_int,
}

/// `gdr_get_attribute`, which versions before 2.5 lack.
type GetAttribute = unsafe extern "C" fn(Connection, c_int, *mut c_int) -> c_int;

/// An open connection to GDRCopy.
#[derive(Debug)]
pub struct GdrCopy {
    api: Api,
    /// Used only under [`lock`].
    connection: Connection,
    /// Whether it reaches device memory by a dma-buf, rather than by the kernel module.
    uses_dma_buf: bool,
    _library: Library,
}

/// Device memory that is mapped for the CPU until this is dropped.
#[derive(Debug)]
pub struct GdrWindow {
    gdr: Arc<GdrCopy>,
    pin: Pin,
    bytes: usize,
    pub mapping: HostMapping,
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::unavailable("GDRCopy", reason)
}

/// Held for every call but a copy. The library guards neither a connection's list of pins nor the counts
/// of mappings and of CUDA's users that all connections share.
fn lock() -> MutexGuard<'static, ()> {
    static LIBRARY_STATE: Mutex<()> = Mutex::new(());
    LIBRARY_STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a call that returns an `errno`.
fn check(call: &str, status: c_int) -> Result<()> {
    let cause = io::Error::from_raw_os_error(status);
    if status == 0 { Ok(()) } else { Err(unavailable(format!("{call} failed: {cause}"))) }
}

/// For `gdr_pin_buffer`. With a dma-buf it passes on the driver's `CUresult`, and has three `errno`s of its
/// own, which are no `CUresult`'s numbers.
fn check_pin(uses_dma_buf: bool, status: c_int) -> Result<()> {
    const CALL: &str = "gdr_pin_buffer";
    const ENOMEM: c_int = 12;
    const EINVAL: c_int = 22;
    const ENOTSUP: c_int = 95;

    if !uses_dma_buf {
        return check(CALL, status);
    }
    // A build without the `cuda` feature has no driver to ask for the words.
    let cause = match status {
        0 | ENOMEM | EINVAL => return check(CALL, status),
        ENOTSUP => return Err(unavailable(format!("{CALL} failed: this GPU's memory cannot be mapped as a dma-buf"))),
        1 => "an invalid argument",
        2 => "that it is out of memory",
        3 | 4 => "that it is not running",
        201 => "an invalid context",
        304 => "a failed system call",
        800 => "that this is not permitted",
        801 => "that this is not supported",
        _ => "an error",
    };
    Err(unavailable(format!("{CALL} failed to export a dma-buf: the CUDA driver reports {cause} (code {status})")))
}

/// Orders the CPU's loads and stores on either side of it as a device sees them.
///
/// An atomic fence need only order them among CPUs, and on Arm it does no more. Nor is the library's own
/// enough: it has none before a copy, and on Arm before 2.5 the one after orders only loads.
fn device_fence() {
    cfg_select! {
        // SAFETY: a barrier changes no register, flag or memory.
        target_arch = "x86_64" => unsafe { std::arch::asm!("mfence", options(nostack, preserves_flags)) },
        // SAFETY: as above.
        target_arch = "aarch64" => unsafe { std::arch::asm!("dsb sy", options(nostack, preserves_flags)) },
        // GDRCopy's only other architecture is POWER, where this is `sync`, which covers devices.
        _ => std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst),
    }
}

/// Runs `copy` after the wait that allowed it, and before any launch that follows.
fn fenced(call: &str, copy: impl FnOnce() -> c_int) -> Result<()> {
    device_fence();
    let status = copy();
    device_fence();
    check(call, status)
}

impl GdrCopy {
    pub fn open() -> Result<Arc<Self>> {
        let describe = |error: libloading::Error| {
            unavailable(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
        };
        let _lock = lock();
        // SAFETY: loading GDRCopy has no precondition, each symbol has the type that its header gives it,
        // and the library stays loaded for as long as the pointers are kept.
        let (library, api, connection) = unsafe {
            let library = Library::new(LIBRARY).map_err(describe)?;
            macro_rules! symbol {
                ($name:literal) => {
                    *library.get($name).map_err(describe)?
                };
            }
            let api = Api {
                close: symbol!("gdr_close"),
                pin_buffer: symbol!("gdr_pin_buffer"),
                unpin_buffer: symbol!("gdr_unpin_buffer"),
                map: symbol!("gdr_map"),
                unmap: symbol!("gdr_unmap"),
                copy_to_mapping: symbol!("gdr_copy_to_mapping"),
                copy_from_mapping: symbol!("gdr_copy_from_mapping"),
            };
            let open: unsafe extern "C" fn() -> Connection = symbol!("gdr_open");
            (library, api, open())
        };
        if connection.0 == 0 {
            return Err(unavailable(
                "gdr_open failed; it needs either access to /dev/gdrdrv, from its kernel module, or GDRCopy 2.6 \
                 or later with a CUDA driver that can map a dma-buf (13.3 or later)",
            ));
        }
        let mut dma_buf = 0;
        // SAFETY: the symbol has the type that its header gives it, and the connection is open.
        let uses_dma_buf = unsafe {
            let get = library.get::<GetAttribute>("gdr_get_attribute");
            get.is_ok_and(|get| get(connection, USING_DMA_BUF, &mut dma_buf) == 0) && dma_buf != 0
        };
        Ok(Arc::new(Self { api, connection, uses_dma_buf, _library: library }))
    }

    /// # Safety
    /// `pages` must be whole pages of a plain allocation that outlives the window.
    pub unsafe fn map(self: &Arc<Self>, pages: Extent) -> Result<GdrWindow> {
        let (api, connection, _lock) = (&self.api, self.connection, lock());
        let (mut pin, mut host) = (Pin(0), ptr::null_mut());
        // SAFETY: the connection is open and locked, and the caller vouches for the pages.
        unsafe {
            check_pin(self.uses_dma_buf, (api.pin_buffer)(connection, pages.start.get(), pages.bytes, 0, 0, &mut pin))?;
            check("gdr_map", (api.map)(connection, pin, &mut host, pages.bytes))
                .inspect_err(|_| _ = (api.unpin_buffer)(connection, pin))?;
        }
        // The mapping would begin before an address that is not on a page boundary. This one is.
        let mapping = HostMapping { host: HostAddress::of(host), device: pages.start };
        Ok(GdrWindow { gdr: self.clone(), pin, bytes: pages.bytes, mapping })
    }
}

impl Drop for GdrCopy {
    fn drop(&mut self) {
        let _lock = lock();
        // SAFETY: every window holds the connection, so none is left.
        _ = unsafe { (self.api.close)(self.connection) };
    }
}

impl GdrWindow {
    /// Stores through the window. None of the stores is left in a write-combining buffer.
    ///
    /// # Safety
    /// `to` must be in the window for as many bytes as `from` has, and nothing else may use them.
    pub unsafe fn write(&self, to: HostAddress, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`.
        fenced("gdr_copy_to_mapping", || unsafe {
            (self.gdr.api.copy_to_mapping)(self.pin, to.as_ptr(), from.as_ptr(), from.len())
        })
    }

    /// # Safety
    /// `from` must be in the window for as many bytes as `to` has, and nothing may write them.
    pub unsafe fn read(&self, from: HostAddress, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `from`.
        fenced("gdr_copy_from_mapping", || unsafe {
            (self.gdr.api.copy_from_mapping)(self.pin, to.as_mut_ptr(), from.as_ptr(), to.len())
        })
    }
}

impl Drop for GdrWindow {
    fn drop(&mut self) {
        let (api, connection, _lock) = (&self.gdr.api, self.gdr.connection, lock());
        // SAFETY: the mapping and the pin are this window's, and are undone in the order that the header asks.
        unsafe {
            (api.unmap)(connection, self.pin, self.mapping.host.as_ptr(), self.bytes);
            (api.unpin_buffer)(connection, self.pin);
        }
    }
}
