//! What `PYTORCH_ALLOC_CONF` asks for. A program can change it at any time, so the adapter passes on each change.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};

use super::nodes::GraphCalls;
use super::types::lock;
use crate::devices::ALIGNMENT;

const POWERS: usize = usize::BITS as usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Settings {
    /// `roundup_power2_divisions`, for the sizes from each power of two to the next.
    divisions: [usize; POWERS],
    /// `garbage_collection_threshold`, or zero.
    collection_threshold: f64,
    /// Given only with `graph_capture_record_stream_reuse`.
    graph_calls: Option<&'static GraphCalls>,
}

static SETTINGS: Mutex<Option<Settings>> = Mutex::new(None);

/// Every request reads these, so they are also kept where that takes no lock.
static DIVISIONS: [AtomicUsize; POWERS] = [const { AtomicUsize::new(0) }; POWERS];

/// `per_process_memory_fraction`, for each device that opens with no tighter limit.
pub static FIRST_FRACTION: OnceLock<f64> = OnceLock::new();

pub fn set(settings: Settings) {
    let mut kept = lock(&SETTINGS);
    DIVISIONS.iter().zip(settings.divisions).for_each(|(place, divisions)| place.store(divisions, SeqCst));
    *kept = Some(settings);
}

/// The size of the block for a request, which is not zero. PyTorch's figures show it.
#[inline]
pub fn rounded(requested: usize) -> usize {
    let (bytes, power) = (requested.min(isize::MAX as usize), requested.ilog2());
    match DIVISIONS[power as usize].load(SeqCst) {
        0 | 1 => bytes.next_multiple_of(ALIGNMENT),
        divisions => bytes.next_multiple_of(ALIGNMENT.max((1 << power) / divisions)),
    }
}

/// The part of a device's limit above which its cache is to give memory back.
pub fn collection_threshold() -> Option<f64> {
    lock(&SETTINGS).map(|settings| settings.collection_threshold).filter(|&threshold| threshold > 0.0)
}

pub fn graph_calls() -> Option<&'static GraphCalls> {
    lock(&SETTINGS).and_then(|settings| settings.graph_calls)
}
