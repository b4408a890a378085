//! What has happened to the memory of every device, as `torch.cuda.memory._record_memory_history` asks.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::UNIX_EPOCH;

use tidegate::__private::Extent;
use tidegate::{DeviceAddress, RawStream};

use super::types::PoolId;
use crate::devices;
use crate::failure::lock;
use crate::tensor::{Context, Object};

/// In the order of PyTorch's `TraceEntry::Action`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Snapshot,
    OutOfMemory,
    /// From PyTorch 2.14.
    Annotate,
}

thread_local! {
    static CURRENT: RefCell<Context> = const { RefCell::new(Context(None)) };
}

impl Context {
    /// Runs a call. Whatever it causes has this context, down to the pages that the library maps for it.
    #[inline]
    pub fn during<R>(context: Object, call: impl FnOnce() -> R) -> R {
        if !context.is_some() {
            return call();
        }
        let outer = CURRENT.try_with(|current| current.replace(Self(Some(Arc::new(context)))));
        let outcome = call();
        _ = outer.map(|outer| CURRENT.set(outer));
        outcome
    }

    #[inline]
    pub fn current() -> Self {
        if !IS_WANTED.load(SeqCst) {
            return Self(None);
        }
        CURRENT.try_with(|current| current.borrow().clone()).unwrap_or_default()
    }

    #[inline]
    pub fn or(self, other: &Self) -> Self {
        Self(self.0.or_else(|| other.0.clone()))
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.0.as_deref().map_or(ptr::null(), Object::as_ptr)
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Event {
    action: Action,
    device: c_int,
    address: DeviceAddress,
    bytes: usize,
    stream: RawStream,
    pool: PoolId,
    /// Microseconds since 1970.
    time: i64,
}

/// Is called for each event, with its context.
pub type Tracker = extern "C" fn(&Event, *const c_void);

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HistorySettings {
    pub is_enabled: bool,
    /// For each device. The oldest are dropped.
    pub most_entries: usize,
    /// A bit for each action that is not to be kept.
    pub skipped: u32,
}

/// One device's, the oldest first.
pub type Events = VecDeque<(Event, Context)>;

struct History {
    settings: HistorySettings,
    tracker: Option<Tracker>,
    events: BTreeMap<c_int, Events>,
    annotations: VecDeque<Arc<Object>>,
}

static HISTORY: Mutex<History> = Mutex::new(History {
    settings: HistorySettings { is_enabled: false, most_entries: 1, skipped: 0 },
    tracker: None,
    events: BTreeMap::new(),
    annotations: VecDeque::new(),
});

/// Whether the history is on, or there is a tracker. It changes under the history's lock.
static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// A forked child has none, since a thread that it lacks may hold the lock.
fn history() -> Option<MutexGuard<'static, History>> {
    (!devices::are_inherited()).then(|| lock(&HISTORY))
}

pub fn configure(settings: HistorySettings, clear: bool) {
    let Some(mut history) = history() else { return };
    history.settings = HistorySettings { most_entries: settings.most_entries.max(1), ..settings };
    if clear || !settings.is_enabled {
        history.events.clear();
        history.annotations.clear();
    }
    IS_WANTED.store(settings.is_enabled || history.tracker.is_some(), SeqCst);
}

pub fn set_tracker(tracker: Tracker) {
    let Some(mut history) = history() else { return };
    history.tracker = Some(tracker);
    IS_WANTED.store(true, SeqCst);
}

/// The caller holds the device's state, so that its events are in order.
#[inline]
pub fn record(action: Action, device: c_int, memory: Extent, stream: RawStream, pool: PoolId, context: &Context) {
    if IS_WANTED.load(SeqCst) {
        let time = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as i64);
        keep(Event { action, device, address: memory.start, bytes: memory.bytes, stream, pool, time }, context);
    }
}

fn keep(event: Event, context: &Context) {
    let Some(mut history) = history() else { return };
    let History { settings, tracker, .. } = *history;
    if settings.is_enabled && settings.skipped & 1 << event.action as u32 == 0 {
        push_within(settings.most_entries, history.events.entry(event.device).or_default(), (event, context.clone()));
    }
    drop(history);
    tracker.inspect(|track| track(&event, context.as_ptr()));
}

pub fn annotate(annotation: Object) {
    if let Some(mut history) = history().filter(|history| history.settings.is_enabled) {
        push_within(history.settings.most_entries, &mut history.annotations, Arc::new(annotation));
    }
}

fn push_within<T>(most: usize, ring: &mut VecDeque<T>, item: T) {
    ring.drain(..(ring.len() + 1).saturating_sub(most));
    ring.push_back(item);
}

pub fn events_of(device: c_int) -> Events {
    history().and_then(|history| history.events.get(&device).cloned()).unwrap_or_default()
}

pub fn annotations() -> VecDeque<Arc<Object>> {
    history().map(|history| history.annotations.clone()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_does_not_wait_for_a_lock_that_its_parent_held() {
        devices::get(0).unwrap();
        let _held = history();
        let mut status = -1;
        // SAFETY: the child calls only what is being tested, and `status` is writable.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                configure(HistorySettings { is_enabled: true, most_entries: 1, skipped: 0 }, true);
                libc::_exit(annotations().len() as c_int);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}
