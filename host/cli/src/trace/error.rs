//! Everything that can be wrong with a trace file: what was found, where, and what to try.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::limits::{self, Limit};
use super::lookalike::Lookalike;
use super::origin::{Origin, Place};
use super::types::TraceDevice;
use crate::units::Bytes;

pub type Result<T, E = Problem> = std::result::Result<T, E>;

const HOW_TO_RECORD: &str = "call `torch.cuda.memory._record_memory_history()` before the work, \
    and `torch.cuda.memory._dump_snapshot(FILE)` after it, while recording is still on";

/// Why a file could not be read as a trace. It displays as one whole line, path first.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    path: PathBuf,
    problem: Problem,
}

impl Error {
    pub(super) fn new(path: &Path, problem: Problem) -> Self {
        let path = path.to_owned();
        Self { path, problem }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}: {1}")]
    At(Place, Box<Problem>),
    #[error(transparent)]
    Limit(#[from] Limit),

    // The file as a whole.
    #[error("cannot be read: {0}")]
    Io(io::Error),
    #[error("the file is empty; expected a CSV trace or a PyTorch memory snapshot")]
    Empty,
    #[error("the file is truncated: it ends in the middle of its data; copy or record it again")]
    Truncated,
    #[error("the gzip data is damaged ({0}); copy the file again")]
    DamagedGzip(io::Error),
    #[error("this is {0}; expected a CSV trace or a PyTorch memory snapshot, plain or gzipped")]
    Foreign(&'static str),
    #[error("this is {0}; to record a snapshot, {HOW_TO_RECORD}")]
    Lookalike(Lookalike),
    #[error("only a snapshot has devices to choose from, and this is text; drop --trace-device")]
    DeviceOfCsv,

    // CSV.
    #[error(
        "neither a PyTorch memory snapshot nor a CSV trace: no header `op,id,size,stream` in the \
         first {} lines",
        limits::TITLE_LINES
    )]
    NoHeader,
    #[error("a step comes before any header; put the line `op,id,size,stream` above it")]
    StepAboveHeader,
    #[error("the header has no `{0}` column; expected `op,id,size,stream`")]
    MissingColumn(&'static str),
    #[error("the header has two `{0}` columns; rename or delete one")]
    RepeatedColumn(&'static str),
    #[error("the header has {0} but no `stream`; name it `stream` if it holds the streams")]
    MisnamedStream(Excerpt),
    #[error("a quote opens here and never closes; close it or delete it")]
    OpenQuote,
    #[error(
        "expected {expected} cells, as in the header, but found {found}; look for a missing or \
         stray separator"
    )]
    CellCount { found: usize, expected: usize },
    #[error("the op is {0}; expected `alloc` or `free`")]
    UnknownOp(Excerpt),
    #[error("the {0} is empty; only a free may leave out its size and stream")]
    EmptyCell(&'static str),
    #[error("the {column} {text} {fault}")]
    Number { column: &'static str, text: Excerpt, fault: NumberFault },
    #[error("there are no steps below the header; add rows such as `alloc,0,1024,0`")]
    NoSteps,

    // The sense of the steps, in either format.
    #[error("alloc of {name}, which is still live since {since}; a free is missing between them")]
    StillLive { name: Name, since: Origin },
    #[error("double free of {name}, which was already freed at {first}")]
    DoubleFree { name: Name, first: Origin },
    #[error("free of unknown {0}, which was never allocated; its alloc must come first")]
    NeverAllocated(Name),
    #[error(
        "free of {name} with size {}, but {since} allocated it with size {}; correct the size or \
         leave it empty",
        freed.0, allocated.0
    )]
    SizeMismatch { name: Name, freed: Bytes, allocated: Bytes, since: Origin },
    #[error("the sizes add up to more than 64 bits can hold; check that they are in bytes")]
    Overflow,

    // Pickles and snapshots.
    #[error("the pickle is damaged: {0}; copy or record it again")]
    DamagedPickle(&'static str),
    #[error("the pickle uses protocol {0}, and 5 is the newest known; save it with `protocol=5`")]
    Protocol(u8),
    #[error(
        "the pickle refers to Python code ({0}), so it is not a memory snapshot, which is plain \
         data; nothing was run"
    )]
    Code(Excerpt),
    #[error("the pickle holds {0}, not a PyTorch memory snapshot; to record one, {HOW_TO_RECORD}")]
    NotSnapshot(&'static str),
    #[error("the snapshot has no segments and no trace of allocations; to record one, {HOW_TO_RECORD}")]
    EmptySnapshot,
    #[error("the snapshot has no segments and no trace for device {}; --trace-device can be {choices}", asked.0)]
    NoSuchDevice { asked: TraceDevice, choices: String },
    #[error("expected {expected} for {what}, as PyTorch writes it, but found {found}")]
    Shape { what: String, expected: &'static str, found: &'static str },
    #[error("segments share their lists of blocks, as none that PyTorch writes do")]
    SharedBlocks,
}

impl Problem {
    /// Says where the problem is.
    pub fn at(self, place: impl Into<Place>) -> Self {
        Self::At(place.into(), Box::new(self))
    }
}

impl From<io::Error> for Problem {
    /// Recovers what the layers of readers had to report as an I/O error.
    fn from(error: io::Error) -> Self {
        let error = match error.downcast() {
            Ok(problem) => return problem,
            Err(error) => error,
        };
        let from_decoder = error.raw_os_error().is_none();
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            io::ErrorKind::InvalidInput if from_decoder => Self::DamagedGzip(error),
            _ => Self::Io(error),
        }
    }
}

/// Why a cell is not taken as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NumberFault {
    #[error("is not a whole number of zero or more; write plain digits, with no unit or separator")]
    NotWhole,
    #[error("is ambiguous, as its separator could mark thousands or decimals; write plain digits")]
    Ambiguous,
    #[error("has an exponent, so it may have been rounded; export it with all of its digits")]
    Exponent,
    #[error("is too large: it overflows 64 bits")]
    TooLarge,
}

/// What a file calls a block. The name is free for another block once this one is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    Id(u64),
    Address(u64),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => write!(f, "id {id}"),
            Self::Address(address) => write!(f, "address {address:#x}"),
        }
    }
}

/// Text from a file, cut short and with its control characters escaped, so fit for a terminal.
#[derive(Debug)]
pub struct Excerpt(String);

impl Excerpt {
    const CHARS: usize = 48;

    pub fn of(text: &str) -> Self {
        let mut chars = text.chars();
        let start = chars.by_ref().take(Self::CHARS);
        let mut shown: String = start.flat_map(char::escape_debug).collect();
        if chars.next().is_some() {
            shown.push_str("...");
        }
        Self(shown)
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.0)
    }
}
