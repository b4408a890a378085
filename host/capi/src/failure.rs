//! How errors and panics become a status, and a text that the calling thread can ask for.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tidegate::__private::{Extent, panic_message};
use tidegate::{DeviceAddress, Error};

/// How a call ended. The numbers never change; treat one that is not listed here as a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
#[must_use]
pub enum Status {
    /// It succeeded.
    Ok = 0,
    /// The request does not fit.
    OutOfMemory = 1,
    /// The stream is being captured into a CUDA graph.
    Capturing = 2,
    /// No live block is at that address. Nothing was changed.
    UnknownPointer = 3,
    /// An argument is wrong.
    InvalidArgument = 4,
    /// There is no such device or no driver, or the process has forked or is exiting.
    Unavailable = 5,
    /// One driver call failed. The device still works.
    DriverError = 6,
    /// The device has faulted, and stays so until the process ends.
    Fault = 7,
    /// A bug in tidegate.
    InternalError = 8,
}

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub text: String,
}

impl Failure {
    pub fn invalid(text: impl Into<String>) -> Self {
        Self { status: Status::InvalidArgument, text: text.into() }
    }

    pub fn out_of_memory(text: impl Into<String>) -> Self {
        Self { status: Status::OutOfMemory, text: text.into() }
    }

    #[cold]
    pub fn unknown_pointer(address: DeviceAddress, relation: &str) -> Self {
        let text = format!("{address} is not {relation} a live block; it was freed already, or is not tidegate's");
        Self { status: Status::UnknownPointer, text }
    }

    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub fn not_free(Extent { start, bytes }: Extent, owner: &str) -> Self {
        Self::invalid(format!(
            "cannot allocate at the exact address {start}: {owner} does not have {bytes} free bytes there"
        ))
    }

    #[cold]
    fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        Self { status: Status::InternalError, text: format!("internal error: {}", panic_message(&*panic)) }
    }

    /// Makes this the thread's last error.
    #[cold]
    fn report(self) -> Status {
        let text = format!("tidegate: {}", self.text);
        let kept = text.floor_char_boundary(TEXT_BYTES - 1);
        let mut terminated = [0; TEXT_BYTES];
        terminated[..kept].copy_from_slice(&text.as_bytes()[..kept]);
        LAST_ERROR.set(terminated);
        self.status
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::OutOfMemory { .. } | Error::TooLarge { .. } => Status::OutOfMemory,
            Error::Capturing { .. } => Status::Capturing,
            Error::InvalidArgument { .. } | Error::WrongDevice { .. } | Error::Asleep { .. } => Status::InvalidArgument,
            Error::Unavailable { .. } | Error::Forked | Error::Exiting => Status::Unavailable,
            Error::Fault { .. } => Status::Fault,
            _ => Status::DriverError,
        };
        Self { status, text: error.to_string() }
    }
}

const TEXT_BYTES: usize = 1024;

thread_local! {
    /// Always holds a zero. An array has no destructor, so it still works while its thread exits.
    static LAST_ERROR: Cell<[u8; TEXT_BYTES]> = const { Cell::new([0; TEXT_BYTES]) };
}

/// The text of this thread's last failure, which its next one overwrites. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast_const().cast())
}

/// Runs the body of an entry. If it fails or panics, that becomes the thread's last error.
#[inline]
pub fn guard<T>(body: impl FnOnce() -> Result<T>) -> std::result::Result<T, Status> {
    // A panic can lose the one block that the call was about, and leaves every other as it was.
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|panic| Err(Failure::from_panic(panic)))
        .map_err(Failure::report)
}

/// As [`guard`], for an entry that returns only a status.
#[inline]
pub fn status_of(body: impl FnOnce() -> Result<()>) -> Status {
    guard(body).err().unwrap_or(Status::Ok)
}

/// Ignores poisoning, because frees must go on working after a panic.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;
    use std::thread;

    use super::*;

    fn last_text() -> String {
        // SAFETY: it is a C string, and this thread does not fail again before it has been copied.
        unsafe { CStr::from_ptr(tidegate_last_error()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(status_of(|| panic!("no block")), Status::InternalError);
        assert_eq!(last_text(), "tidegate: internal error: no block");
    }

    #[test]
    fn a_failed_call_and_a_fault_have_statuses_of_their_own() {
        let simulation = tidegate::Simulation::new(tidegate::SimulationOptions::new()).unwrap();
        let device = &simulation.devices()[0];
        let make_stream = || status_of(|| Ok(device.stream().map(drop)?));
        simulation.fail_call(device, tidegate::DriverCall::CreateStream, 1).unwrap();
        assert_eq!([make_stream(), make_stream()], [Status::DriverError, Status::Ok]);
        simulation.raise_fault(device).unwrap();
        assert_eq!(make_stream(), Status::Fault);
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        assert_eq!(status_of(|| Err(Failure::invalid("é".repeat(TEXT_BYTES)))), Status::InvalidArgument);
        assert_eq!(last_text().len(), TEXT_BYTES - 2);
    }

    #[test]
    fn the_last_error_outlasts_a_success_and_is_the_thread_s_own() {
        assert_eq!(status_of(|| Err(Failure::invalid("mine"))), Status::InvalidArgument);
        assert_eq!(status_of(|| Ok(())), Status::Ok);
        assert_eq!(last_text(), "tidegate: mine");
        assert_eq!(thread::spawn(last_text).join().unwrap(), "");
    }
}
