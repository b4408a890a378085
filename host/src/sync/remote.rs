//! Another process's progress: words of shared memory that it raises, and that only the host ever waits on.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::MmapRaw;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::primitives::spin_loop;
use crate::queue::Queue;
use crate::reactor::{Line, stepping};
use crate::timeline::Mark;
use crate::wait::{Deadline, poll_pausing};

/// The words of one process, as either has mapped them.
pub struct Words {
    memory: MmapRaw,
    /// Set when their process will raise no more.
    pub failure: OnceLock<Error>,
}

impl Words {
    pub fn new(memory: MmapRaw) -> Arc<Self> {
        Arc::new(Self { memory, failure: OnceLock::new() })
    }

    pub fn all(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and lives as long as this, and every process uses its words atomically.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<u64>()) }
    }
}

/// Some work has finished when this word has at least this value.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    pub word: usize,
    pub value: u64,
}

/// A place among another process's words.
#[derive(Clone)]
pub struct Promise {
    pub words: Arc<Words>,
    pub place: Threshold,
}

impl Promise {
    pub fn poll(&self) -> Result<bool> {
        // Read first, since whatever was raised comes before it.
        let failure = self.words.failure.get();
        match self.word().load(Ordering::SeqCst) >= self.place.value {
            true => Ok(true),
            false => failure.cloned().map_or(Ok(false), Err),
        }
    }

    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        poll_pausing(spin_loop, deadline, "the other process's work to finish", || self.poll())
    }

    pub async fn kept(&self, context: &Context) -> Result<()> {
        if self.poll()? {
            return Ok(());
        }
        let (place, promise) = ((Line::Word(self.word().as_ptr().addr()), (self.place.value, 0)), self.clone());
        context.events().reactor.run(Some(place), stepping(move || Ok(promise.poll()?.then_some(()))))?.await
    }

    fn word(&self) -> &AtomicU64 {
        &self.words.all()[self.place.word]
    }
}

impl fmt::Debug for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.fmt(f)
    }
}

/// Is told of each layer of a pass, in order. It is dropped with the recorder.
pub trait Listener: fmt::Debug + Send + Sync {
    /// `queue` is given if the mark has just been recorded on it.
    fn note_layer(&self, mark: &Arc<Mark>, queue: Option<&Queue>);
}
