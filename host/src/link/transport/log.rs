//! A queue of messages in shared memory, with one writer and one reader.
//!
//! A socket fills when its reader stops, and a queue on the heap dies with its writer. This does neither: it grows, so a
//! message that has to be sent always can be. The writer goes back to the start whenever all has been read.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::{MmapOptions, MmapRaw, RemapOptions, UncheckedAdvice};

use super::message::{FRAME_BYTES, Frame, LogMessage, decode, encode};
use crate::error::{Error, Result};
use crate::size::KIB;

/// What is mapped at first, and what stays in memory after a backlog has been read.
const USUAL_BYTES: usize = 64 * KIB;

/// From this many messages on, the log takes only those that follow from what it has accepted already.
const FULL: u64 = 1 << 16;

/// How far a log has been written and read. Both processes have it mapped, and the reader changes only `read`.
#[repr(C)]
pub struct Positions {
    /// How many messages have ever been put in the log, and how many taken from it.
    written: AtomicU64,
    pub read: AtomicU64,
    /// The number of the message that lies at the log's start.
    first: AtomicU64,
}

impl Positions {
    pub fn is_full(&self) -> bool {
        let written = self.written.load(SeqCst);
        self.read.load(SeqCst) != written && written - self.first.load(SeqCst) >= FULL
    }
}

/// One process's mapping of a log's frames.
pub struct Log {
    frames: MmapRaw,
    /// What the file has for it. Touching a mapping beyond that would kill the process.
    most_bytes: usize,
}

impl Log {
    pub fn map(file: &File, offset: usize, most_bytes: usize) -> io::Result<Self> {
        if most_bytes < USUAL_BYTES {
            return Err(io::Error::other("its file is too short; see `ulimit -f`"));
        }
        Ok(Self { frames: MmapOptions::new().offset(offset as u64).len(USUAL_BYTES).map_raw(file)?, most_bytes })
    }

    /// Appends all of `messages`, or none. Returns whether the reader had read all before them, and so may be asleep.
    pub fn append(&mut self, at: &Positions, messages: impl IntoIterator<Item = LogMessage>) -> Result<bool> {
        let before = at.written.load(SeqCst);
        if at.read.load(SeqCst) == before {
            let used = before - at.first.swap(before, SeqCst);
            self.give_back(used as usize * FRAME_BYTES);
        }
        let (first, mut written) = (at.first.load(SeqCst), before);
        for message in messages {
            // SAFETY: the frame is mapped, and the reader does not look at it until `written` has passed it.
            unsafe { self.frame(written - first)?.write(encode(message)) };
            written += 1;
        }
        // The reader stores `read` and then loads `written`, so at least one of the two sees the other's store.
        at.written.store(written, SeqCst);
        Ok(at.read.load(SeqCst) == before)
    }

    pub fn take(&mut self, at: &Positions) -> Result<Option<LogMessage>> {
        let read = at.read.load(SeqCst);
        if read == at.written.load(SeqCst) {
            return Ok(None);
        }
        // SAFETY: the frame is mapped, and the writer changes neither it nor `first` until `read` has passed it.
        let frame = unsafe { self.frame(read.wrapping_sub(at.first.load(SeqCst)))?.read() };
        at.read.store(read + 1, SeqCst);
        decode(&frame).map(Some)
    }

    /// Where a frame is, until the next call. The mapping grows to reach it.
    fn frame(&mut self, index: u64) -> Result<*mut Frame> {
        if index >= (self.most_bytes / FRAME_BYTES) as u64 {
            return Err(failure(io::Error::other("it is full of messages that have not been read")));
        }
        let offset = index as usize * FRAME_BYTES;
        if offset + FRAME_BYTES > self.frames.len() {
            let bytes = (2 * offset).min(self.most_bytes);
            // SAFETY: the file is that long, and no pointer into the mapping is kept.
            unsafe { self.frames.remap(bytes, RemapOptions::new().may_move(true)) }.map_err(failure)?;
        }
        Ok(self.frames.as_mut_ptr().wrapping_add(offset).cast())
    }

    /// Frees the memory that a backlog of `bytes` took.
    fn give_back(&self, bytes: usize) {
        if bytes > USUAL_BYTES {
            let extra = self.frames.len() - USUAL_BYTES;
            // SAFETY: every frame has been read, and the range lies within the mapping.
            _ = unsafe { self.frames.unchecked_advise_range(UncheckedAdvice::Remove, USUAL_BYTES, extra) };
        }
    }
}

pub fn failure(error: io::Error) -> Error {
    Error::unavailable("the link's shared memory", error.to_string())
}
