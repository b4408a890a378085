//! The names of things: devices, streams and addresses.

use std::ffi::c_void;
use std::fmt;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// Which device something is on. It prints as `cuda:0`, `sim` or `sim:1`.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// assert_eq!(device.id().to_string(), "sim");
/// assert!(device.id().is_simulated());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceId {
    simulation: Option<SimulationId>,
    ordinal: u32,
}

impl DeviceId {
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only the CUDA driver makes one"))]
    pub(crate) fn cuda(ordinal: u32) -> Self {
        Self { simulation: None, ordinal }
    }

    pub(crate) fn simulated(simulation: SimulationId, ordinal: u32) -> Self {
        Self { simulation: Some(simulation), ordinal }
    }

    /// The device's number among the CUDA devices, or within its simulation.
    pub fn ordinal(self) -> u32 {
        self.ordinal
    }

    /// Whether the device is simulated, and so are the times that it reports.
    pub fn is_simulated(self) -> bool {
        self.simulation.is_some()
    }

    #[inline]
    pub(crate) fn simulation(self) -> Option<SimulationId> {
        self.simulation
    }

    /// Whether one driver runs both devices, so that they can copy and wait between them.
    pub(crate) fn is_peer_of(self, other: Self) -> bool {
        self.simulation == other.simulation
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.simulation, self.ordinal) {
            (None, ordinal) => write!(f, "cuda:{ordinal}"),
            (Some(_), 0) => f.write_str("sim"),
            (Some(_), ordinal) => write!(f, "sim:{ordinal}"),
        }
    }
}

/// Also tells two simulations apart.
impl fmt::Debug for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.simulation {
            None => write!(f, "{self}"),
            Some(SimulationId(number)) => write!(f, "{self} of simulation {number}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SimulationId(NonZeroU32);

impl SimulationId {
    pub fn next() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Self(NonZeroU32::MIN.saturating_add(MADE.fetch_add(1, Ordering::SeqCst)))
    }
}

/// A stream's identity. Unlike its raw handle, it is never given to another stream of the process.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let first = device.stream()?.id();
/// assert_ne!(device.stream()?.id(), first);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(u64);

impl StreamId {
    pub(crate) fn next() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(MADE.fetch_add(1, Ordering::SeqCst))
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {}", self.0)
    }
}

/// A stream as the driver and other libraries know it: CUDA's `CUstream`, or `cudaStream_t`.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let handle = stream.expose_raw().as_ptr();
/// assert_eq!(tidegate::RawStream::from_ptr(handle), stream.expose_raw());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawStream(pub(crate) usize);

impl RawStream {
    /// The legacy default stream, as most libraries name it.
    pub(crate) const DEFAULT: Self = Self(0);
    /// `CU_STREAM_LEGACY`: the same stream, named explicitly.
    pub(crate) const LEGACY: Self = Self(1);
    /// `CU_STREAM_PER_THREAD`: one number, but another stream on every thread.
    pub(crate) const PER_THREAD: Self = Self(2);

    /// The stream with this handle.
    pub fn from_ptr(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    /// The handle, for another library.
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// An address as kernels see it: CUDA's `CUdeviceptr`. Holding one is harmless; what is done with
/// it is not tracked.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let buffer = stream.alloc::<f32>(8)?;
/// assert_eq!(buffer.view(2..)?.address(), buffer.address().byte_add(8));
/// assert_eq!(buffer.address().get() % 256, 0);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct DeviceAddress(u64);

impl DeviceAddress {
    /// The address of an empty buffer.
    pub const NULL: Self = Self(0);

    /// The address with this number.
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The address as a number.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The address `bytes` further on.
    #[must_use]
    pub const fn byte_add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    /// How many bytes this address lies beyond `start`, which must not be greater.
    pub(crate) const fn bytes_from(self, start: Self) -> usize {
        (self.0 - start.0) as usize
    }
}

impl fmt::Debug for DeviceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Display for DeviceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// An address as the CPU sees it, kept as a number so that it can cross threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostAddress(usize);

impl HostAddress {
    pub fn of<T>(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }

    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    pub fn byte_add(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}
