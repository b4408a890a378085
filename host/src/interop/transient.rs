//! Recognising *transient* streams: another library's, which are known to be alive only during a call that names them.
//!
//! The driver gives a destroyed stream's handle to the next new one, so they are told apart by its serial numbers.
//! Outside those calls the handle is never used, and their work is waited for by an event behind the whole device.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use crate::driver::{RawStream, StreamSerial};
use crate::error::{Error, Result};
use crate::stream::{Device, Stream};
use crate::timeline::Queue;

/// A stream that has come to `with_foreign_stream`.
pub struct Known {
    /// None for the default stream.
    serial: Option<StreamSerial>,
    pub stream: Stream,
}

const MOST_RECENT: usize = 16;

thread_local! {
    /// Spares a thread its device's lock. The latest is last. They are `Rc`s because cloning a stream updates counts
    /// that all threads share.
    static RECENT: RefCell<Vec<Rc<Known>>> = const { RefCell::new(Vec::new()) };
}

/// Which stream a handle is now. It fails if that is under capture.
///
/// # Safety
/// `raw` must be a live stream.
#[inline]
pub unsafe fn recognise(device: &Device, raw: RawStream) -> Result<Rc<Known>> {
    // Only a stream that is still alive is sure to have kept its handle.
    let has_handle = |known: &Known| {
        known.stream.queue().raw() == raw && (known.serial.is_none() || known.stream.queue().is_vouched())
    };
    match find_recent(device, has_handle) {
        Some(known) => known.stream.queue().refuse_driver_capture().map(|()| known),
        // SAFETY: the contract is the same.
        None => unsafe { identify(device, raw) },
    }
}

#[inline(always)]
fn find_recent(device: &Device, matches: impl Fn(&Known) -> bool) -> Option<Rc<Known>> {
    let is_it = |known: &&Rc<Known>| matches(known) && known.stream.device() == device;
    RECENT.try_with(|recent| recent.borrow().iter().rfind(is_it).cloned()).ok()?
}

/// As `recognise`, by asking the driver.
#[inline]
unsafe fn identify(device: &Device, raw: RawStream) -> Result<Rc<Known>> {
    let serial = match raw {
        RawStream::DEFAULT | RawStream::LEGACY => None,
        // SAFETY: the caller gives a live stream.
        _ => match unsafe { device.context().driver().identify_stream(raw) }? {
            None => return Err(Error::Capturing { stream: raw }),
            serial => serial,
        },
    };
    // SAFETY: the contract is the same.
    find_recent(device, |known| known.serial == serial).map_or_else(|| unsafe { add_recent(device, raw, serial) }, Ok)
}

#[cold]
unsafe fn add_recent(device: &Device, raw: RawStream, serial: Option<StreamSerial>) -> Result<Rc<Known>> {
    let stream = match serial {
        // SAFETY: the caller gives a live stream, and it is checked to be this device's.
        Some(_) => unsafe { check_owns(device, raw).map(|()| transient_stream(device, raw, serial)) }?,
        None => device.default_stream(),
    };
    let known = Rc::new(Known { serial, stream });
    _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        recent.push(known.clone());
        // All threads' own default streams share a handle, so the device cannot keep each, and its thread must.
        let oldest = recent.iter().position(|known| known.stream.queue().raw() != RawStream::PER_THREAD);
        oldest.filter(|_| recent.len() > MOST_RECENT).map(|oldest| recent.remove(oldest))
    });
    Ok(known)
}

/// The stream with this handle and serial. With no serial, it is the latest that had the handle.
///
/// # Safety
/// Whenever the result is given work or an event, `raw` must be a live stream of this device.
pub unsafe fn transient_stream(device: &Device, raw: RawStream, serial: Option<StreamSerial>) -> Stream {
    let mut queues = device.foreign_queues().lock();
    if let Some((known, queue)) = queues.get_mut(&raw)
        && serial.is_none_or(|serial| *known.get_or_insert(serial) == serial)
    {
        return Stream::new(device, queue.clone());
    }
    // SAFETY: the contract is the same.
    let queue = Arc::new(unsafe { Queue::transient(device.context(), raw) });
    let earlier = queues.insert(raw, (serial, queue.clone()));
    // Dropping a queue calls the driver, so the lock goes first.
    drop((queues, earlier));
    Stream::new(device, queue)
}

/// # Safety
/// `raw` must be a live stream.
pub unsafe fn check_owns(device: &Device, raw: RawStream) -> Result<()> {
    // SAFETY: the caller gives a live stream.
    if unsafe { device.context().driver().owns_stream(raw) }? {
        return Ok(());
    }
    Err(Error::invalid(format!("the stream does not belong to the primary context of {}", device.id())))
}
