//! Counts the calls that reach a driver, by kind.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::primitives::Padded;

macro_rules! driver_calls {
    ($($(#[$doc:meta])* $kind:ident,)*) => {
        /// A kind of driver call: what [`DriverCalls`] counts, and what a simulation can make fail.
        ///
        /// ```
        /// use tidegate::{Device, DriverCall};
        ///
        /// let device = Device::simulated()?;
        /// let _stream = device.stream()?;
        /// assert_eq!(device.driver_calls().of(DriverCall::CreateStream), 1);
        /// # Ok::<(), tidegate::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DriverCall {
            $($(#[$doc])* $kind,)*
        }

        impl DriverCall {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => stringify!($kind),)*
                }
            }
        }
    };
}

driver_calls! {
    /// Creating a stream.
    CreateStream,
    /// Destroying a stream.
    DestroyStream,
    /// Asking which stream a handle is, or whether it is being captured.
    QueryStream,
    /// Creating an event.
    CreateEvent,
    /// Destroying an event.
    DestroyEvent,
    /// Recording an event on a stream.
    RecordEvent,
    /// Asking whether an event has finished.
    QueryEvent,
    /// Making a stream wait for an event.
    WaitEvent,
    /// Making a stream write its progress to host memory.
    Announce,
    /// Reserving address space.
    ReserveAddresses,
    /// Mapping a page, of any size: a new one, or one that gains a second address.
    MapPage,
    /// Unmapping a page, which frees it unless it has another address.
    UnmapPage,
    /// A plain allocation of device memory.
    Allocate,
    /// Freeing a plain allocation.
    Free,
    /// Allocating from a driver pool.
    PoolAllocate,
    /// Freeing to a driver pool.
    PoolFree,
    /// Allocating or registering pinned host memory.
    Pin,
    /// Freeing or unregistering pinned host memory.
    Unpin,
    /// Loading a module, or a kernel from one.
    Load,
    /// Launching a kernel.
    Launch,
    /// Queuing a copy, or a few stores.
    Copy,
    /// A call of no other kind. A later version may give some of these a kind of their own.
    Other,
    /// Creating a graph, adding to it, or making it ready to launch.
    BuildGraph,
    /// Launching a graph.
    LaunchGraph,
    /// Destroying a graph.
    DestroyGraph,
}

const KINDS: usize = DriverCall::ALL.len();

/// How many driver calls of each kind a device has made, failed ones included.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let stream = device.stream()?;
/// drop(stream.alloc::<f32>(1000)?);
///
/// let warm = device.driver_calls();
/// drop(stream.alloc::<f32>(1000)?);
/// assert_eq!(device.driver_calls().since(&warm).total(), 0);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct DriverCalls([u64; KINDS]);

impl DriverCalls {
    /// The calls of one kind.
    pub fn of(&self, kind: DriverCall) -> u64 {
        self.0[kind as usize]
    }

    /// The calls of every kind together.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    /// The calls made after `earlier` was read.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind].saturating_sub(earlier.0[kind])))
    }
}

impl fmt::Debug for DriverCalls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(DriverCall::ALL.iter().zip(self.0).filter(|&(_, count)| count > 0)).finish()
    }
}

/// A row of the counters, which one thread has to itself for the length of a driver call.
#[derive(Clone, Copy)]
pub struct CounterRow(pub usize);

impl CounterRow {
    pub const COUNT: usize = 16;
}

/// Each row needs no atomic update and shares no cache line. The last is shared by the calls that found their row taken.
#[derive(Default)]
pub struct CallCounter([Padded<[AtomicU64; KINDS]>; CounterRow::COUNT + 1]);

impl CallCounter {
    #[inline]
    pub fn count(&self, kind: DriverCall, calls: u64, row: Option<CounterRow>) {
        let count = &self.0[row.map_or(CounterRow::COUNT, |row| row.0)].0[kind as usize];
        match row {
            Some(_) => count.store(count.load(Ordering::Relaxed) + calls, Ordering::Release),
            None => _ = count.fetch_add(calls, Ordering::SeqCst),
        }
    }

    pub fn read(&self) -> DriverCalls {
        DriverCalls(std::array::from_fn(|kind| self.0.iter().map(|shard| shard.0[kind].load(Ordering::SeqCst)).sum()))
    }
}
