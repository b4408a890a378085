//! What the simulated device's race checker reports.

use std::fmt;
use std::ops::Range;
use std::panic::Location;

use crate::id::{DeviceAddress, StreamId};
use crate::size::Size;

/// A misuse of memory that the simulated device found, in [`Error::Race`](crate::Error::Race). It
/// prints as an explanation, with what to change.
///
/// ```
/// use tidegate::{Device, Error, RaceKind};
///
/// let device = Device::simulated()?;
/// let (writer, reader) = (device.stream()?, device.stream()?);
/// let mut x = writer.alloc::<u32>(4)?;
/// writer.fill(&mut x, 7)?;
///
/// // The untracked view skips the wait for the fill, and nothing else provides it.
/// let Err(Error::Race { report, .. }) = reader.download(&unsafe { x.untracked() }) else { panic!() };
/// assert_eq!(report.kind, RaceKind::MissingWait);
/// assert_eq!(report.earlier.unwrap().stream, Some(writer.id()));
/// assert_eq!(report.later.stream, Some(reader.id()));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RaceReport {
    /// What is wrong.
    pub kind: RaceKind,
    /// The bytes at fault: the first run of them, if there are several.
    pub bytes: Range<DeviceAddress>,
    /// The access that may not have finished. There is none if `later` is wrong by itself.
    pub earlier: Option<MemoryAccess>,
    /// The access at which the fault was found.
    pub later: MemoryAccess,
}

/// What a [`RaceReport`] is about, which also has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RaceKind {
    /// Two accesses to a buffer, of which one or both write, have no order.
    MissingWait,
    /// A dropped buffer's memory went to a new one while work could still use it.
    ReusedWhileInUse,
    /// Memory was freed or unmapped while work could still use it.
    FreedWhileInUse,
    /// Work was queued on memory that no buffer has.
    UseAfterFree,
    /// Work was queued on a range that begins in a buffer and runs past its end.
    OutOfBounds,
    /// The host was given a copy of memory that nothing had written. Only a
    /// [strict](crate::SimulationOptions::strict) simulation reports it.
    Unwritten,
}

/// One side of a [`RaceReport`], which also has an example.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryAccess {
    /// What makes the access, in words for people: ``kernel `fill` ``, `a copy`, `the host`.
    pub operation: String,
    /// Whether it may change the memory, as allocating and freeing do.
    pub writes: bool,
    /// The stream that it was queued on, if it is a launch or a copy.
    pub stream: Option<StreamId>,
    /// The line of the program that asked for it. Allocating and freeing have none.
    pub caller: Option<&'static Location<'static>>,
}

impl MemoryAccess {
    fn actor(&self) -> String {
        self.stream.map_or_else(|| "the allocating stream".into(), |stream| stream.to_string())
    }
}

impl fmt::Display for MemoryAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {}", if self.writes { "a write" } else { "a read" }, self.operation)?;
        self.stream.map_or(Ok(()), |stream| write!(f, " on {stream}"))?;
        self.caller.map_or(Ok(()), |caller| write!(f, ", at {caller}"))
    }
}

impl RaceReport {
    fn advice(&self) -> String {
        let first = self.earlier.as_ref().map(MemoryAccess::actor).unwrap_or_default();
        match (self.kind, self.later.stream) {
            (RaceKind::MissingWait, Some(second)) => format!(
                "make {second} wait for {first} between the two, with `wait_stream` or an event; \
                 or pass the buffer itself, which is tracked"
            ),
            (RaceKind::MissingWait, None) => {
                format!("make the host wait for {first} between the two, with `synchronize`")
            }
            (RaceKind::ReusedWhileInUse | RaceKind::FreedWhileInUse, _) => format!(
                "nothing waited for {first} when the earlier access's buffer was dropped; \
                 pass that stream to the buffer's `record_stream` before the drop"
            ),
            (RaceKind::UseAfterFree, _) => "keep the buffer that had this address until its work is queued".into(),
            (RaceKind::OutOfBounds, _) => "check the length that was given with the address".into(),
            (RaceKind::Unwritten, _) => {
                "write it first, or copy only a view of what is written; `alloc` gives stale memory".into()
            }
        }
    }
}

impl fmt::Display for RaceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.bytes;
        let (title, problem) = match self.kind {
            RaceKind::MissingWait => ("race", "nothing orders these two accesses"),
            RaceKind::ReusedWhileInUse => ("race", "a new buffer has memory that work on a dropped one may still use"),
            RaceKind::FreedWhileInUse => ("race", "memory was freed while work may still use it"),
            RaceKind::UseAfterFree => ("use after free", "no buffer has this memory"),
            RaceKind::OutOfBounds => ("access out of bounds", "this memory is past the end of the buffer"),
            RaceKind::Unwritten => ("read of unwritten memory", "nothing has written this memory"),
        };
        writeln!(f, "{title} on {} at {start}..{end}: {problem}", Size(end.bytes_from(start)))?;
        match &self.earlier {
            Some(earlier) => writeln!(f, "  earlier: {earlier}\n  later:   {}", self.later)?,
            None => writeln!(f, "  access:  {}", self.later)?,
        }
        write!(f, "  to mend: {}", self.advice())
    }
}
