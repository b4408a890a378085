//! The one error type.

mod race;

use std::fmt;
use std::time::Duration;

pub use race::{MemoryAccess, RaceKind, RaceReport};
pub use tidegate_device::__private::{KernelBug, KernelReport, KernelThread, SourceLine, ThreadAction, panic_message};

use crate::id::{DeviceId, RawStream};
use crate::size::Size;

/// What tidegate's calls return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong.
///
/// ```
/// use tidegate::{Device, Error};
///
/// let device = Device::simulated()?;
/// device.set_memory_limit(Some(64 << 20))?;
/// let error = device.stream()?.alloc::<u8>(1 << 30).unwrap_err();
/// assert!(matches!(error, Error::OutOfMemory { requested_bytes, .. } if requested_bytes == 1 << 30));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit, even with every cache given back.
    #[error(
        "out of memory on {device}: asked for {}; {} live, {} waiting on streams, {} held, {}",
        Size(*requested_bytes), Size(*live_bytes), Size(*pending_bytes), Size(*held_bytes),
        Bound(*limit_bytes, *capacity_bytes, *headroom_bytes)
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The device that was asked.
        device: DeviceId,
        /// The bytes asked for.
        requested_bytes: usize,
        /// The bytes in buffers that have not been dropped.
        live_bytes: usize,
        /// The bytes that were freed behind unfinished work.
        pending_bytes: usize,
        /// The bytes that tidegate has from the driver.
        held_bytes: usize,
        /// The device's memory limit, if one is set.
        limit_bytes: Option<usize>,
        /// The size of the device's memory, which other programs share.
        capacity_bytes: usize,
        /// How much of that is left free for other libraries.
        headroom_bytes: usize,
    },

    /// That much more host memory cannot be pinned, because of the limit or of the driver.
    #[error(
        "out of pinned host memory: asked for {}; {} is pinned already{}",
        Size(*requested_bytes), Size(*pinned_bytes),
        limit_bytes.map(|limit| format!(", limit {}", Size(limit))).unwrap_or_default()
    )]
    #[non_exhaustive]
    OutOfPinnedMemory {
        /// The bytes asked for.
        requested_bytes: usize,
        /// The bytes that are pinned for this device.
        pinned_bytes: usize,
        /// The limit on those, if one is set.
        limit_bytes: Option<usize>,
    },

    /// The size in bytes is more than any address space holds.
    #[error("{len} elements of {element_size} bytes are more than can be addressed")]
    #[non_exhaustive]
    TooLarge {
        /// The elements asked for.
        len: usize,
        /// The size of one.
        element_size: usize,
    },

    /// A wait ran out of time. Nothing was changed, so it can be tried again.
    #[error("timed out after {timeout:?} waiting for {awaited}")]
    #[non_exhaustive]
    Timeout {
        /// What did not happen in time.
        awaited: &'static str,
        /// How long it was given.
        timeout: Duration,
    },

    /// A call that never waits found unfinished GPU work.
    #[error("the GPU work is not known to have finished; wait for it first")]
    NotReady,

    /// The recorder was dropped before it recorded what is being waited for.
    #[error("the recorder was dropped before it recorded")]
    Abandoned,

    /// A `CpuGpuEvent` was recorded again before its last record was waited for.
    #[error("the event's last record has not been waited for yet")]
    AlreadyRecorded,

    /// A layer was recorded twice, or before an earlier one.
    #[error("layer {layer} was recorded out of order: layer {expected} is next")]
    #[non_exhaustive]
    LayerOutOfOrder {
        /// The layer that was named.
        layer: usize,
        /// The layer that is next.
        expected: usize,
    },

    /// A layer is beyond the end of the pass.
    #[error("there is no layer {layer} in a pass of {layers}")]
    #[non_exhaustive]
    NoSuchLayer {
        /// The layer that was named.
        layer: usize,
        /// How many the pass has.
        layers: usize,
    },

    /// A range of elements does not lie within its buffer.
    #[error("elements {start}..{end} do not lie within a buffer of {len}")]
    #[non_exhaustive]
    OutOfBounds {
        /// The first element asked for.
        start: usize,
        /// One past the last.
        end: usize,
        /// The buffer's length.
        len: usize,
    },

    /// An operand has another length than the operation needs.
    #[error("expected {expected} elements, but the buffer has {found}")]
    #[non_exhaustive]
    LengthMismatch {
        /// The length needed.
        expected: usize,
        /// The length given.
        found: usize,
    },

    /// An argument belongs to another device than the one that it was given to.
    #[error("an argument on {found:?} was given to {expected:?}")]
    #[non_exhaustive]
    WrongDevice {
        /// The device that was to do the work.
        expected: DeviceId,
        /// The argument's device.
        found: DeviceId,
    },

    /// An argument is wrong in a way that has no variant of its own.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// What was given, and what would do.
        reason: String,
    },

    /// A device or a feature is missing from this build, driver or machine.
    #[error("{what} is not available: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// What is missing.
        what: String,
        /// Why, and what to try.
        reason: String,
    },

    /// Another library is capturing the stream into a CUDA graph, which cannot hold this call, or that capture has been spoiled.
    /// Nothing was queued, and the capture is as it was.
    #[error(
        "stream {:p} is being captured into another library's CUDA graph, which can hold launches, copies and fills, but no wait, \
         event, download or replay",
        stream.as_ptr()
    )]
    #[non_exhaustive]
    Capturing {
        /// The stream under capture.
        stream: RawStream,
    },

    /// Some memory cannot be safely used in a graph, or beside one, because of another library. Nothing was queued, and any capture
    /// can go on. [`Device::adopt_stream`](crate::Device::adopt_stream) has the rules.
    #[error("{reason}")]
    #[non_exhaustive]
    ForeignGraph {
        /// Why, and what would do.
        reason: &'static str,
    },

    /// A module did not compile or load.
    #[error("the module did not load: {log}")]
    #[non_exhaustive]
    BadModule {
        /// The driver's verdict, and its compiler's log.
        log: String,
    },

    /// A kernel with no Rust body was launched on the simulated device.
    #[error("kernel `{kernel}` cannot run on the simulated device; give it a body with `Kernel::with_simulated_body`")]
    #[non_exhaustive]
    NoSimulatedBody {
        /// The kernel's name.
        kernel: String,
    },

    /// The simulated device found a race, a use after free, an access out of bounds or unwritten memory. The call
    /// that returns it has queued nothing for that access, and the device still works.
    #[error("{report}")]
    #[non_exhaustive]
    Race {
        /// The accesses, and what is missing between them.
        report: Box<RaceReport>,
    },

    /// A worker pool's job panicked, or the build of its engine did.
    #[error("the job panicked: {message}")]
    #[non_exhaustive]
    JobPanicked {
        /// What the panic said.
        message: String,
    },

    /// The device has faulted. Its queued work is lost, and it stays so until the process ends.
    #[error("{device} has faulted: {cause}")]
    #[non_exhaustive]
    Fault {
        /// The device.
        device: DeviceId,
        /// What the driver said.
        cause: String,
        /// The bug in a kernel that caused it, where that is known; see [`Error::kernel_report`].
        report: Option<Box<KernelReport>>,
    },

    /// One driver call failed. The device still works.
    #[error("{call} failed on {device}: {message} (code {code})")]
    #[non_exhaustive]
    Driver {
        /// The device.
        device: DeviceId,
        /// The call's name.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// What the driver says that means.
        message: String,
    },

    /// The device was opened before a `fork`, and this is the child.
    #[error("a device opened before a fork cannot be used in the child; start children with exec, or fork first")]
    Forked,

    /// The process is exiting, and the driver may be gone.
    #[error("the process is exiting")]
    Exiting,

    /// A call was made inside [`Stream::capture`](crate::Stream::capture) that a graph cannot hold. It did nothing, and
    /// the capture can go on.
    #[error("`{call}` cannot be captured into a CUDA graph; call it before the capture, or between replays")]
    #[non_exhaustive]
    NotCapturable {
        /// The call's name.
        call: &'static str,
    },

    /// The host asked for a slice of pinned memory that a [`CapturedGraph`](crate::CapturedGraph) could be replayed on
    /// meanwhile.
    #[error("a CUDA graph uses this buffer, so it lends no slice; use `read_at` or `write_at`, or drop the graph")]
    HeldByGraph,

    /// The process at the other end of a [`Link`](crate::Link) has ended, closed it, or lost its device. What it had
    /// finished and sent can still be received and used.
    #[error("the other process has gone: {reason}")]
    #[non_exhaustive]
    PeerGone {
        /// How it went.
        reason: &'static str,
    },

    /// What came over a [`Link`](crate::Link) cannot be used.
    #[error("the other process sent a message that cannot be used: {reason}")]
    #[non_exhaustive]
    BadMessage {
        /// What is wrong with it.
        reason: String,
    },

    /// A buffer would be written while another process may still read it.
    #[error("the buffer is on loan to another process; wait for the loan to end")]
    OnLoan,

    /// The memory is in a [`MemoryGroup`](crate::MemoryGroup) that is asleep, or that another thread is putting to sleep or
    /// waking. Nothing was queued.
    #[error("memory group `{group}` is asleep; wake it first")]
    #[non_exhaustive]
    Asleep {
        /// The group's name.
        group: String,
    },
}

impl Error {
    /// The `code` of a driver call that found no device memory for itself.
    pub(crate) const OUT_OF_MEMORY: u32 = 2;

    pub(crate) fn is_driver_out_of_memory(&self) -> bool {
        matches!(self, Self::Driver { code: Self::OUT_OF_MEMORY, .. })
    }

    #[cold]
    pub(crate) fn out_of_reach(owner: DeviceId, user: DeviceId) -> Self {
        let what = format!("the memory of {owner}, to a kernel on {user},");
        Self::unavailable(what, "the two cannot reach each other; copy the buffer across")
    }

    pub(crate) fn no_addresses(bytes: usize) -> Self {
        Self::unavailable(format!("address space for {}", Size(bytes)), "the process may have no more; see `ulimit -v`")
    }

    /// An [`InvalidArgument`](Self::InvalidArgument), for a library that is built on tidegate.
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidArgument { reason: reason.into() }
    }

    /// An [`Unavailable`](Self::Unavailable), likewise.
    pub fn unavailable(what: impl ToString, reason: impl Into<String>) -> Self {
        Self::Unavailable { what: what.to_string(), reason: reason.into() }
    }

    /// The bug inside a kernel that made the device fault: a panic on any device, or on the simulated one, any
    /// [`KernelBug`]. A launch only queues work, so the error comes from a later call.
    ///
    /// ```
    /// use tidegate::{Device, KernelBug, Kernels, LaunchConfig};
    /// use tidegate_device::prelude::*;
    ///
    /// #[kernel]
    /// fn count(total: &Cell<u32>) {
    ///     total.update(|total| total + 1); // not atomic
    /// }
    ///
    /// let stream = Device::simulated()?.stream()?;
    /// let count = stream.device().load_kernels(Kernels::SIMULATED_ONLY)?.get(count)?;
    /// let mut total = stream.alloc_zeroed(1)?;
    /// let outcome = stream.launch(&count, LaunchConfig::new(1, 2), (&mut total,)).and_then(|()| stream.synchronize());
    ///
    /// let error = outcome.unwrap_err();
    /// let report = error.kernel_report().unwrap();
    /// assert_eq!((report.bug, report.threads.len()), (KernelBug::Race, 2));
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn kernel_report(&self) -> Option<&KernelReport> {
        if let Self::Fault { report, .. } = self { report.as_deref() } else { None }
    }

    /// Whether the device will never work again for this process, so that retrying is pointless.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Fault { .. } | Self::Forked | Self::Exiting)
    }
}

/// The same as `Display`, because this is what `unwrap` and a failed `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What an out-of-memory error ran into: the limit, or else the card; and the headroom.
struct Bound(Option<usize>, usize, usize);

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(Some(limit), ..) => write!(f, "limit {}", Size(limit)),
            Self(None, capacity, _) => write!(f, "{} on the device", Size(capacity)),
        }?;
        if self.2 > 0 { write!(f, ", headroom {}", Size(self.2)) } else { Ok(()) }
    }
}

/// The error of a call that takes a value by move, with that value, so that nothing is lost.
/// `?` turns it into an [`Error`].
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let refused = stream.alloc::<u8>(7)?.cast::<u32>().unwrap_err();
/// assert_eq!(refused.into_inner().len(), 7);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Refused<T>(Box<(Error, T)>);

impl<T> Refused<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self(Box::new((error, value)))
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The value, as it was.
    pub fn into_inner(self) -> T {
        self.0.1
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.0.0
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(self.error()).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<T> std::error::Error for Refused<T> {}
