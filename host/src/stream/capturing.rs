//! Whether the calling thread's work goes into a graph. The graph itself is built in `graph`.

use std::cell::Cell;

use super::grouping;
use crate::error::{Error, Result};
use crate::primitives::per_thread;

per_thread! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.with(Cell::get)
}

/// For a `call` that a graph cannot hold.
#[inline]
pub fn refuse(call: &'static str) -> Result<()> {
    if is_on() { Err(Error::NotCapturable { call }) } else { Ok(()) }
}

pub fn begin() -> Switch {
    Switch::to(true)
}

/// Lets work run at once, even inside a capture. That is as good as a node if it makes something that never changes.
/// Such a thing is in no memory group either, since a sleep could discard it.
pub fn suspend() -> (Switch, grouping::Scope) {
    (Switch::to(false), grouping::suspend())
}

/// Puts the thread back as it was when this is dropped.
#[must_use]
pub struct Switch {
    was_on: bool,
}

impl Switch {
    fn to(is_on: bool) -> Self {
        Self { was_on: IS_ON.with(|was_on| was_on.replace(is_on)) }
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        IS_ON.with(|is_on| is_on.set(self.was_on));
    }
}
