//! Which memory group the calling thread's allocations go to, on each device.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::allocator::Group;
use crate::id::DeviceId;
use crate::primitives::per_thread;

per_thread! {
    /// The innermost last.
    static GROUPS: RefCell<Vec<Arc<Group>>> = const { RefCell::new(Vec::new()) };
}

per_thread! {
    /// Whether there are any. It has no destructor, so reading it is one load.
    static IS_ON: Cell<bool> = const { Cell::new(false) };
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.with(Cell::get)
}

/// The innermost group of `device`.
pub fn current(device: DeviceId) -> Option<Arc<Group>> {
    let innermost =
        |groups: &RefCell<Vec<Arc<Group>>>| groups.borrow().iter().rfind(|it| it.device() == device).cloned();
    is_on().then(|| GROUPS.with(innermost))?
}

pub fn enter(group: &Arc<Group>) -> Scope {
    let mut groups = GROUPS.with(|groups| groups.borrow().clone());
    groups.push(group.clone());
    Scope { outer: Some(replace(groups)) }
}

/// Takes the thread out of every group.
pub fn suspend() -> Scope {
    Scope { outer: is_on().then(|| replace(Vec::new())) }
}

/// Puts the thread back as it was when this is dropped.
#[must_use]
pub struct Scope {
    outer: Option<Vec<Arc<Group>>>,
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.outer.take().map(replace);
    }
}

fn replace(groups: Vec<Arc<Group>>) -> Vec<Arc<Group>> {
    IS_ON.with(|is_on| is_on.set(!groups.is_empty()));
    GROUPS.with(|slot| slot.replace(groups))
}
