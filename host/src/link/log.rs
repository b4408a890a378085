//! A queue of messages in shared memory, with one writer and one reader.
//!
//! A socket fills when its reader stops, and a queue on the heap dies with its writer. This does neither: it grows, so a
//! message that has to be sent always can be. The writer goes back to the start whenever all has been read.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::{MmapOptions, MmapRaw, RemapOptions, UncheckedAdvice};

use super::message::{Frame, Message};
use super::segment::{Header, failure};
use crate::error::Result;
use crate::size::KIB;

/// What is mapped at first, and what stays in memory after a backlog has been read.
const USUAL_BYTES: usize = 64 * KIB;

/// From this many messages on, the log takes only those that follow from what it has accepted already.
const FULL: u64 = 1 << 16;

/// One process's mapping of a log. Its positions are in the segment's header.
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

    pub fn is_full(header: &Header) -> bool {
        let written = header.written.load(SeqCst);
        header.read.load(SeqCst) != written && written - header.first.load(SeqCst) >= FULL
    }

    /// Appends all of `messages`, or none. Returns whether the reader had read all before them, and so may be asleep.
    pub fn append(&mut self, header: &Header, messages: impl IntoIterator<Item = Message>) -> Result<bool> {
        let before = header.written.load(SeqCst);
        if header.read.load(SeqCst) == before {
            let used = before - header.first.swap(before, SeqCst);
            self.give_back(used as usize * size_of::<Frame>());
        }
        let (first, mut written) = (header.first.load(SeqCst), before);
        for message in messages {
            // SAFETY: the frame is mapped, and the reader does not look at it until `written` has passed it.
            unsafe { self.frame(written - first)?.write(message.encode()) };
            written += 1;
        }
        // The reader stores `read` and then loads `written`, so at least one of the two sees the other's store.
        header.written.store(written, SeqCst);
        Ok(header.read.load(SeqCst) == before)
    }

    pub fn take(&mut self, header: &Header) -> Result<Option<Message>> {
        let read = header.read.load(SeqCst);
        if read == header.written.load(SeqCst) {
            return Ok(None);
        }
        // SAFETY: the frame is mapped, and the writer changes neither it nor `first` until `read` has passed it.
        let frame = unsafe { self.frame(read.wrapping_sub(header.first.load(SeqCst)))?.read() };
        header.read.store(read + 1, SeqCst);
        Message::decode(frame).map(Some)
    }

    /// Where a frame is, until the next call. The mapping grows to reach it.
    fn frame(&mut self, index: u64) -> Result<*mut Frame> {
        if index >= (self.most_bytes / size_of::<Frame>()) as u64 {
            return Err(failure(io::Error::other("it is full of messages that have not been read")));
        }
        let offset = index as usize * size_of::<Frame>();
        if offset + size_of::<Frame>() > self.frames.len() {
            let bytes = (2 * offset).min(self.most_bytes);
            // SAFETY: the file is that long, and no pointer into the mapping is kept.
            unsafe { self.frames.remap(bytes, RemapOptions::new().may_move(true)) }.map_err(failure)?;
        }
        Ok(self.frames.as_mut_ptr().wrapping_add(offset).cast())
    }

    /// Frees the memory that a backlog of `bytes` took.
    fn give_back(&self, bytes: usize) {
        if bytes > USUAL_BYTES {
            // SAFETY: every frame has been read, and the range lies within the mapping.
            _ = unsafe {
                self.frames.unchecked_advise_range(
                    UncheckedAdvice::Remove,
                    USUAL_BYTES,
                    self.frames.len() - USUAL_BYTES,
                )
            };
        }
    }
}
