//! The groups that Python has named, and the one that each thread is in. A device has a memory group for one from when a
//! tensor of that group is first allocated there.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::num::NonZeroU32;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crate::devices;
use crate::failure::{Failure, Result, lock};
use crate::tensor::GroupId;

pub struct Named {
    pub name: String,
    /// Its lock is held throughout a sleep or a wake, and comes before every other.
    pub is_asleep: Mutex<bool>,
}

static ALL: Mutex<Vec<Arc<Named>>> = Mutex::new(Vec::new());

/// It spares the programs that have no group a look at the thread's.
static HAS_ANY: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CURRENT: Cell<Option<GroupId>> = const { Cell::new(None) };
}

pub fn add(name: String) -> Result<GroupId> {
    devices::refuse_child()?;
    let mut all = lock(&ALL);
    all.push(Arc::new(Named { name, is_asleep: Mutex::new(false) }));
    HAS_ANY.store(true, SeqCst);
    Ok(GroupId(u32::try_from(all.len()).ok().and_then(NonZeroU32::new).expect("no process has 2^32 groups")))
}

pub fn named(GroupId(number): GroupId) -> Result<Arc<Named>> {
    devices::refuse_child()?;
    let found = lock(&ALL).get(number.get() as usize - 1).cloned();
    found.ok_or_else(|| Failure::invalid(format!("there is no group {number}")))
}

#[inline]
pub fn current() -> Option<GroupId> {
    HAS_ANY.load(SeqCst).then(|| CURRENT.get())?
}

/// Returns the group that the thread was in.
pub fn switch_to(group: Option<GroupId>) -> Option<GroupId> {
    CURRENT.replace(group)
}
