//! The calling thread's capture.

use std::cell::RefCell;

use super::builder::Capture;
use crate::buffer::temporary::set_placer;
use crate::error::{Error, Result};
use crate::primitives::per_thread;
use crate::stream::{Stream, capturing};

per_thread! {
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

/// Makes `capture` the thread's while `work` runs. If that fails or panics, the capture is dropped.
pub(super) fn during<R, E>(capture: Capture, work: impl FnOnce() -> Result<R, E>) -> Result<(Capture, R), E> {
    struct Reset;

    impl Drop for Reset {
        fn drop(&mut self) {
            set_placer(None);
            CAPTURE.with(RefCell::take);
        }
    }

    let (_mode, _reset) = (capturing::begin(), Reset);
    set_placer(Some(capture.placer()));
    CAPTURE.with(|slot| slot.replace(Some(capture)));
    let result = work()?;
    Ok((CAPTURE.with(RefCell::take).expect("a capture is under way"), result))
}

/// Lets `stream` add to the thread's capture. The result is None if the thread is not capturing.
pub fn add<R>(stream: &Stream, add: impl FnOnce(&mut Capture) -> Result<R>) -> Result<Option<R>> {
    capturing::is_on().then(|| with(|capture| capture.check(stream).and_then(|()| add(capture)))).transpose()
}

/// For work that is known to have begun inside a capture.
pub fn with<R>(add: impl FnOnce(&mut Capture) -> Result<R>) -> Result<R> {
    let elsewhere = || Err(Error::invalid("a scope that is being captured can be used only by the capturing thread"));
    CAPTURE.with(|slot| slot.borrow_mut().as_mut().map_or_else(elsewhere, add))
}
