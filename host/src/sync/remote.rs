//! Another process's progress: words of shared memory that it raises, and that only the host ever waits on.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::MmapRaw;
use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::primitives::spin_loop;
use crate::timeline::{Context, Mark, Queue};
use crate::wait::reactor::{Sequence, stepping};
use crate::wait::{Wait, poll_pausing};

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

    /// The value of the counter that starts at this word.
    pub fn counter(&self, start: usize) -> u64 {
        self.all()[start..][..COUNTER_WORDS].iter().fold(0, |most, word| most.max(word.load(Ordering::SeqCst)))
    }

    fn has_reached(&self, Threshold { counter, value }: Threshold) -> bool {
        self.counter(counter) >= value
    }
}

/// One stream's progress is the greater of two words. The stream writes the first, and the host raises the second.
pub const COUNTER_WORDS: usize = 2;

/// Some work has finished when the counter that starts at this word has at least this value.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    pub counter: usize,
    pub value: u64,
}

impl Threshold {
    /// For work that has finished already: any word is at least zero.
    pub const REACHED: Self = Self { counter: 0, value: 0 };
}

/// How to tell that some work of another process has finished.
#[derive(Clone)]
pub struct Promise {
    pub words: Arc<Words>,
    /// It covers all that the stream had been given, tracked or not.
    pub ready: Threshold,
    /// The part of that work which is known to matter. It is enough if the process has ended before the rest did.
    pub needed: SmallVec<[Threshold; 1]>,
}

impl Promise {
    pub fn poll(&self) -> Result<bool> {
        // Read first, since whatever was raised comes before it.
        let failure = self.words.failure.get();
        match failure {
            _ if self.words.has_reached(self.ready) => Ok(true),
            None => Ok(false),
            Some(_) if self.needed.iter().all(|&needed| self.words.has_reached(needed)) => Ok(true),
            Some(failure) => Err(failure.clone()),
        }
    }

    pub async fn finished(&self, context: &Context, wait: Wait) -> Result<()> {
        match wait {
            Wait::Blocking(deadline) => poll_pausing(spin_loop, deadline, "the other process's work to finish", || {
                Ok(self.poll()?.then_some(()))
            }),
            Wait::Awaited if self.poll()? => Ok(()),
            Wait::Awaited => {
                let sequence = Sequence::Word(self.words.all()[self.ready.counter].as_ptr().addr());
                let (position, promise) = (Some((sequence, (self.ready.value, 0))), self.clone());
                context.reactor().run(position, stepping(move || Ok(promise.poll()?.then_some(()))))?.await
            }
        }
    }
}

impl fmt::Debug for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ready.fmt(f)
    }
}

/// Is told of each layer of a pass, in order. It is dropped with the recorder.
pub trait Listener: fmt::Debug + Send + Sync {
    /// `queue` is given if the mark has just been recorded on it.
    fn note_layer(&mut self, mark: &Arc<Mark>, queue: Option<&Queue>);
}
