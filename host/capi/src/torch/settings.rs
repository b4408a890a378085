//! What `PYTORCH_ALLOC_CONF` asks for. A program can change it at any time, so the adapter passes on each change.

#![forbid(unsafe_code)]

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::capture_reuse::GraphCalls;
use crate::devices::{self, ALIGNMENT};
use crate::failure::lock;

/// The powers of two that a size can reach.
pub const POWERS: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Settings {
    /// `roundup_power2_divisions`, for the sizes from each power of two to the next.
    divisions: [usize; POWERS],
    /// `garbage_collection_threshold`, or zero.
    collection_threshold: f64,
    /// `per_process_memory_fraction`. As in PyTorch, only the first value counts.
    memory_fraction: f64,
    graph_calls: &'static GraphCalls,
    /// `graph_capture_record_stream_reuse`.
    reuses_in_capture: bool,
    /// `throw_on_cudamalloc_oom`.
    rejects: bool,
}

static SETTINGS: Mutex<Option<Settings>> = Mutex::new(None);

/// Every request reads these, so they are also kept where that takes no lock.
static DIVISIONS: [AtomicUsize; POWERS] = [const { AtomicUsize::new(0) }; POWERS];

/// A forked child has no use for them, and may have inherited their lock held.
pub fn set(settings: Settings) {
    if devices::are_inherited() {
        return;
    }
    let mut kept = lock(&SETTINGS);
    DIVISIONS.iter().zip(settings.divisions).for_each(|(place, divisions)| place.store(divisions, SeqCst));
    *kept = Some(Settings { memory_fraction: kept.unwrap_or(settings).memory_fraction, ..settings });
}

/// The size of the block for a request. PyTorch's figures show it.
#[inline]
pub fn rounded(requested: NonZeroUsize) -> usize {
    let (bytes, power) = (requested.get().min(isize::MAX as usize), requested.ilog2());
    match DIVISIONS[power as usize].load(SeqCst) {
        0 | 1 => bytes.next_multiple_of(ALIGNMENT),
        divisions => bytes.next_multiple_of(ALIGNMENT.max((1 << power) / divisions)),
    }
}

/// The part of a device's limit above which its cache is to give memory back.
pub fn collection_threshold() -> Option<f64> {
    lock(&SETTINGS).map(|settings| settings.collection_threshold).filter(|&threshold| threshold > 0.0)
}

/// For each device that opens with no tighter limit.
pub fn memory_fraction() -> Option<f64> {
    lock(&SETTINGS).map(|settings| settings.memory_fraction)
}

/// Whether a request that is over the budget counts as rejected, and not as having run out of memory.
pub fn rejects() -> bool {
    lock(&SETTINGS).is_some_and(|settings| settings.rejects)
}

pub fn graph_calls() -> Option<&'static GraphCalls> {
    lock(&SETTINGS).map(|settings| settings.graph_calls)
}

/// The same, if a block may be used again within a capture.
pub fn graph_calls_for_reuse() -> Option<&'static GraphCalls> {
    lock(&SETTINGS).filter(|settings| settings.reuses_in_capture).map(|settings| settings.graph_calls)
}
