//! The shared memory in which one end of a link writes to the other: a header, the counters of its streams, and its log.
//!
//! The other end has it mapped too, so what is written there outlives its writer.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::MmapOptions;
use rustix::process::{Resource, getrlimit};

use super::log::{Log, Positions, failure};
use super::message::{LogMessage, bad};
use super::robust_mutex::RobustMutex;
use crate::driver::shared_file;
use crate::error::{Error, Result};
use crate::size::{GIB, KIB};
use crate::sync::Words;

/// The header and the counters, of which there are enough for 8,000 streams at once.
pub const WORDS_BYTES: usize = 128 * KIB;

pub const HEADER_WORDS: usize = size_of::<Header>() / size_of::<u64>();

/// The file takes memory only where it is written. It has its full length from the start, so that the log can grow with no
/// descriptor kept open.
const FILE_BYTES: u64 = 16 * GIB as u64;

#[repr(C)]
pub struct Header {
    /// The `FAILED` and `CLOSED` bits, which only the writer sets.
    status: AtomicU64,
    /// Zero, and then `CLAIMED` or `REVOKED` for good.
    reader: AtomicU64,
    pub log: Positions,
    /// How many allocations have been taken from the socket.
    pub descriptors_taken: AtomicU64,
    /// Not zero while the next of them stays there, since the reader can open no descriptor.
    pub is_reader_short: AtomicU64,
    /// The writer's link thread holds it, so that the reader can see the writer die.
    pub mutex: RobustMutex,
}

const FAILED: u64 = 1;
const CLOSED: u64 = 2;

const CLAIMED: u64 = 1;
const REVOKED: u64 = 2;

impl Header {
    pub fn of(words: &Words) -> &Self {
        // SAFETY: a header is `HEADER_WORDS` atomic words, with no padding.
        unsafe { &*words.all()[..HEADER_WORDS].as_ptr().cast() }
    }

    /// Says that the counters may never rise again. The writer may still be reading what it has borrowed.
    pub fn set_failed(&self) {
        self.status.fetch_or(FAILED, SeqCst);
    }

    pub fn is_failed(&self) -> bool {
        self.status.load(SeqCst) & FAILED != 0
    }

    /// Says that the writer will write nothing more, and reads nothing of the other end's.
    pub fn set_closed(&self) {
        self.status.fetch_or(CLOSED, SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.status.load(SeqCst) & CLOSED != 0
    }

    /// Makes sure that no process will ever start to read. Returns whether none has.
    pub fn revoke(&self) -> bool {
        self.reader.compare_exchange(0, REVOKED, SeqCst, SeqCst) != Err(CLAIMED)
    }
}

pub struct SharedMemory {
    pub words: Arc<Words>,
    log: Log,
}

impl SharedMemory {
    /// A new one, and the file by which the other end opens it.
    pub fn create() -> Result<(Self, File)> {
        // A file that passes this limit kills the process.
        let bytes = FILE_BYTES.min(getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX));
        let file = shared_file::create(bytes as usize)?;
        Ok((Self::map(&file)?, file))
    }

    /// The other end's, of which this process becomes the one reader.
    pub fn open(descriptor: OwnedFd) -> Result<Self> {
        let memory = Self::map(&descriptor.into())?;
        match memory.header().reader.compare_exchange(0, CLAIMED, SeqCst, SeqCst) {
            Ok(_) => Ok(memory),
            Err(REVOKED) => Err(Error::PeerGone { reason: "it gave up when the process that listened for it ended" }),
            Err(_) => Err(bad("another link has read it already")),
        }
    }

    pub fn header(&self) -> &Header {
        Header::of(&self.words)
    }

    /// Appends all of `messages` to the log, or none. Returns whether the reader may be asleep.
    pub fn append(&mut self, messages: impl IntoIterator<Item = LogMessage>) -> Result<bool> {
        self.log.append(&Header::of(&self.words).log, messages)
    }

    /// The log's next message.
    pub fn take(&mut self) -> Result<Option<LogMessage>> {
        self.log.take(&Header::of(&self.words).log)
    }

    fn map(file: &File) -> Result<Self> {
        let log_bytes = (file.metadata().map_err(failure)?.len() as usize).saturating_sub(WORDS_BYTES);
        let log = Log::map(file, WORDS_BYTES, log_bytes).map_err(failure)?;
        Ok(Self { words: Words::new(MmapOptions::new().len(WORDS_BYTES).map_raw(file).map_err(failure)?), log })
    }
}
