//! How much of anything a file may hold, and what is said when it holds more.
//!
//! The limits are far above what real traces need. They bound the time and memory that a wrong or
//! damaged file can cost, and they keep every index within 32 bits.

const KIB: usize = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Steps of any trace.
pub const STEPS: usize = 100_000_000;
/// Streams of any trace; a replay creates each of them.
pub const STREAMS: usize = 1024;

/// Bytes of a CSV file, after decompression.
pub const CSV_BYTES: u64 = 4 * GIB;
/// Bytes of one CSV row, over all the lines that its quoted cells span.
pub const ROW_BYTES: usize = 64 * KIB;
/// Lines above the header.
pub const TITLE_LINES: u32 = 1000;
/// Rows that hold no step: enough for a spreadsheet that exports its whole grid.
pub const IDLE_ROWS: usize = 2_000_000;

/// Bytes of a pickle, after decompression.
pub const PICKLE_BYTES: u64 = GIB;
/// Levels of lists and dicts within one another. A snapshot has fewer than ten.
pub const NESTING: usize = 256;
/// Bytes of memory that each byte of a pickle may decode into. Snapshots need two to six.
pub const EXPANSION: u64 = 8;
/// Memory that a pickle may decode into however short it is.
pub const DECODED_FLOOR: u64 = 64 * MIB;
/// Memory that a pickle may decode into however long it is.
pub const DECODED_CEILING: u64 = 4 * GIB;
/// Entries of one device's trace in a snapshot.
pub const ENTRIES: usize = 16_000_000;
/// Values that wait to be put in a container. PyTorch's C++ pickler lets a whole trace wait.
pub const LOOSE_VALUES: usize = ENTRIES + 1000;
/// Keys of an entry, segment, block or frame. They are searched one by one.
pub const KEYS: usize = 64;

/// The limit that a file has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("more than the limit of {STEPS} steps; replay a part of the trace")]
    Steps,
    #[error("the sizes add up to more than 64 bits can hold; check that they are in bytes")]
    Overflow,
    #[error("more than the limit of {STREAMS} streams; check that the stream column holds streams")]
    Streams,
    #[error("more than the limit of {} GiB of text; replay a part of the trace", CSV_BYTES / GIB)]
    CsvBytes,
    #[error(
        "the row is longer than the limit of {} KiB; check that this is a CSV trace and that its \
         quotes are closed",
        ROW_BYTES / KIB
    )]
    RowBytes,
    #[error("more than the limit of {IDLE_ROWS} rows that hold no step; delete the blank rows")]
    IdleRows,
    #[error("the pickle is larger than the limit of {} GiB; record with a lower `max_entries`", PICKLE_BYTES / GIB)]
    PickleBytes,
    #[error("the pickle is nested deeper than the limit of {NESTING} levels, as no snapshot is")]
    Nesting,
    #[error(
        "the pickle decodes into more than the limit of {EXPANSION} times its size or {} GiB; if \
         it is a snapshot, record with a lower `max_entries`",
        DECODED_CEILING / GIB
    )]
    Decoded,
    #[error("more than the limit of {ENTRIES} entries; record with a lower `max_entries`")]
    Entries,
    #[error("the pickle piles up more than the limit of {LOOSE_VALUES} values outside any list")]
    LooseValues,
    #[error("a dict has more than the limit of {KEYS} keys, as none that PyTorch writes does")]
    Keys,
}
