//! The one seam to the hardware, with CUDA and the simulated device beneath it.
//!
//! The seam is as thin as CUDA's driver API and keeps its rules: it tracks nothing, and nothing in
//! it waits for the GPU except the calls that say so. It has no blocking wait at all, because
//! CUDA's cannot time out; waiting is polling, in `timeline`.
//!
//! A call that asks for memory returns `Ok(None)` when there is none, so that the caller can make
//! room and try again.

mod calls;
#[cfg(feature = "cuda")]
mod cuda;
pub mod gdrcopy;
mod handles;
pub mod host;
mod info;
mod oom_retry;
mod process;
pub mod shared_file;
mod simulated;
pub mod watch;
mod work;

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use calls::{CallCounter, DriverCall, DriverCalls};
#[cfg(feature = "cuda")]
pub use cuda::{count as count_cuda, open as open_cuda};
pub use handles::*;
pub use info::DeviceInfo;
pub use oom_retry::{OomRetry, Trim, TrimScope};
pub use process::{Process, ProcessLocal};
pub use simulated::*;
use tidegate_device::__private::Geometry;
pub use watch::Watch;
pub use work::*;

use crate::error::{Error, Result};
pub use crate::id::RawStream;
use crate::id::{DeviceAddress, DeviceId, HostAddress, StreamId};

/// The smallest page of virtual memory. Every page's size and address are multiples of it.
pub const GRANULE: usize = 2 << 20;

pub type SharedDriver = Arc<dyn Driver>;

/// One device.
pub trait Driver: StreamCalls + MemoryCalls + SharingCalls + WorkCalls + GraphCalls + Send + Sync {
    fn info(&self) -> &DeviceInfo;

    fn calls(&self) -> &CallCounter;

    /// Fails if the device has faulted, for waiters that would otherwise make no call.
    fn check_health(&self) -> Result<()>;

    /// Fails, once, if a race was found in a free, which has no caller to tell. It is no driver call.
    fn check_frees(&self) -> Result<()> {
        Ok(())
    }

    /// Says that no known work uses a plain allocation any more, and that it will be freed. It is no driver call.
    fn note_free_due(&self, _start: DeviceAddress) {}

    /// Says that another library may write this memory. It is no driver call.
    fn lend_for_writing(&self, _extent: Extent) {}

    /// Says that work may use `extent` as a whole, whichever buffers lie in it, or that it no longer may. It is no driver call.
    fn treat_as_one_buffer(&self, _extent: Extent, _is_on: bool) {}

    /// Says that the host has set the word of a [`Hold::Gate`]. It is no driver call.
    fn note_gate_opened(&self, _word: DeviceAddress) {}

    /// The host memory that the device pinned for itself when it was opened.
    fn own_pinned_bytes(&self) -> usize {
        0
    }

    /// Lets another library find this device on the calling thread, if the thread has none, until the result is dropped.
    fn lend_context(&self) -> Option<Box<dyn Any>> {
        None
    }
}

/// Streams and events. Every handle passed in must be alive and of this driver.
pub trait StreamCalls {
    /// Creates a stream that does not synchronise with the default one.
    fn create_stream(&self, priority: Priority) -> Result<RawStream>;

    /// Work already queued still runs. The handle may go to the very next stream created.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Whether a stream made elsewhere belongs to this device: to its primary context, or to a green context of that.
    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool>;

    /// Whether the calling thread is in a green context, which has a default stream of its own.
    fn is_in_green_context(&self) -> bool {
        false
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;

    /// A number that tells a stream from every other that has had its handle, or `None` while it is
    /// being captured.
    unsafe fn identify_stream(&self, stream: RawStream) -> Result<Option<StreamSerial>>;

    fn create_event(&self, kind: EventKind) -> Result<RawEvent>;

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Records the event behind the work of every stream of the device, destroyed ones included. It spoils any capture, so
    /// it fails with `Capturing` if it can tell that one is open.
    unsafe fn record_event_on_device(&self, event: RawEvent) -> Result<()>;

    /// Whether `record_event_on_device` blocks the host until that work has finished.
    fn blocks_to_record_on_device(&self) -> bool {
        false
    }

    /// Whether the work before the event's latest record has finished.
    unsafe fn query_event(&self, event: RawEvent) -> Result<bool>;

    /// As `query_event`, for a caller that lets nothing rely on the answer. So a simulation does not count the work as seen.
    unsafe fn peek_at_event(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the contract is the same.
        unsafe { self.query_event(event) }
    }

    /// Binds to the event's latest record, so the event may be recorded again at once. The event
    /// may be a peer device's.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Queues a write of `value` to word number `word` of some host memory that is never freed, and
    /// returns that word. A driver that cannot does nothing.
    unsafe fn announce(&self, _stream: RawStream, _word: usize, _value: u64) -> Result<Option<&'static AtomicU64>> {
        Ok(None)
    }

    /// Queues a write of `value` to an aligned word of pinned memory. False if the driver cannot.
    unsafe fn announce_at(&self, _stream: RawStream, _word: DeviceAddress, _value: u64) -> Result<bool> {
        Ok(false)
    }

    /// The time between two timed events that have finished; zero if `end` came first.
    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration>;
}

/// Memory. Whatever is given back must have come from the matching call, and no unfinished work
/// may use it.
pub trait MemoryCalls {
    /// The bytes of the device that no program holds. There may be more to be had: where the GPU shares the host's
    /// memory, this leaves out what the system can reclaim.
    fn free_memory(&self) -> Result<usize>;

    /// Whether the driver would refuse `bytes` now, which is a whole number of granules. It costs far less than mapping
    /// pages until one is refused.
    fn would_refuse(&self, bytes: usize) -> Result<bool> {
        Ok(self.free_memory()? < bytes)
    }

    /// Whether an address is in a plain allocation of this device's primary context, whoever made it.
    #[cfg(feature = "cuda")]
    fn owns_memory(&self, _address: DeviceAddress) -> Result<bool> {
        Ok(false)
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<Option<DeviceAddress>>;

    unsafe fn release_addresses(&self, range: Extent) -> Result<()>;

    /// Puts one new page behind all of `page`, which must be reserved and not mapped. It costs about the same whatever its
    /// size, and can only ever be mapped and unmapped whole.
    unsafe fn map(&self, page: Extent) -> Result<Option<()>>;

    /// Maps a page from `map` at `alias` as well, which must be reserved and not mapped, and be unmapped before the page is.
    unsafe fn map_alias(&self, page: Extent, alias: DeviceAddress) -> Result<Option<()>>;

    /// Unmaps some whole pages, and frees those that are not aliases. It does not wait for work that uses them.
    unsafe fn unmap(&self, pages: Extent) -> Result<()>;

    fn allocate(&self, bytes: usize) -> Result<Option<DeviceAddress>>;

    /// **Blocks** until every kernel on the device has finished. So meanwhile does each other thread that launches, copies,
    /// allocates, or creates a stream or an event.
    unsafe fn free(&self, address: DeviceAddress) -> Result<()>;

    /// The host's memory, which pinned memory comes from, divided among the devices.
    fn share_of_host(&self) -> usize;

    /// Allocates pinned memory, which every peer device can reach.
    fn allocate_host(&self, bytes: usize, caching: HostCaching) -> Result<Option<HostMapping>>;

    /// **Blocks** like `free`.
    unsafe fn free_host(&self, address: HostAddress) -> Result<()>;

    /// Pins the caller's own memory, which must stay allocated until it is unregistered.
    unsafe fn register_host(&self, address: HostAddress, bytes: usize) -> Result<Option<HostMapping>>;

    /// **Blocks** like `free`.
    unsafe fn unregister_host(&self, address: HostAddress) -> Result<()>;

    /// The driver takes `cap` as a hint, and rounds it up.
    fn create_pool(&self, cap: Option<usize>) -> Result<RawPool>;

    /// If the pool is current, the default one takes its place.
    unsafe fn destroy_pool(&self, pool: RawPool) -> Result<()>;

    fn current_pool(&self) -> Result<RawPool>;

    /// `None` is the device's default pool.
    unsafe fn set_current_pool(&self, pool: Option<RawPool>) -> Result<()>;

    /// Shows the driver that the pool frees before `behind`, which has finished, have happened. A query
    /// does not, and until then no trim gives their memory back.
    unsafe fn acknowledge_frees(&self, behind: RawEvent) -> Result<()>;

    unsafe fn trim_pool(&self, pool: RawPool) -> Result<()>;

    /// The memory exists from this point of `stream` on.
    unsafe fn allocate_from_pool(
        &self,
        pool: RawPool,
        bytes: usize,
        stream: RawStream,
    ) -> Result<Option<DeviceAddress>>;

    /// The memory may be used by work that `stream` follows.
    unsafe fn free_to_pool(&self, address: DeviceAddress, stream: RawStream) -> Result<()>;
}

/// Memory that other processes and devices reach.
pub trait SharingCalls {
    /// `bytes` is a whole number of granules.
    fn create_shareable(&self, bytes: usize) -> Result<Option<RawShareable>>;

    /// The memory lasts for as long as any process has it mapped, or has a descriptor of it. What was imported cannot be
    /// exported.
    unsafe fn export(&self, memory: RawShareable) -> Result<OwnedFd>;

    /// Maps what another process exported from this device, which is to be of `bytes`.
    fn import(&self, exported: BorrowedFd<'_>, bytes: usize, access: Access) -> Result<RawShareable>;

    /// No unfinished work of this process may use it. It does not wait.
    unsafe fn release_shareable(&self, memory: RawShareable) -> Result<()>;

    /// Has `map` make pages that can be exported, from now on, if the device can.
    fn share_new_pages(&self) {}

    /// The page that is mapped at this address, where the driver can share it.
    fn page_around(&self, _address: DeviceAddress) -> Option<Extent> {
        None
    }

    /// A descriptor of the page that begins at this address. It fails if there is none.
    fn export_page(&self, _page: DeviceAddress) -> Result<OwnedFd> {
        Err(no_shared_pages())
    }

    /// Puts an exported page at addresses that are reserved and not mapped, for `unmap` to take away.
    unsafe fn import_page(&self, _exported: BorrowedFd<'_>, _page: Extent) -> Result<()> {
        Err(no_shared_pages())
    }

    /// Lets this device's work reach live memory of `peer`, until that is freed or unmapped. False if the two cannot.
    unsafe fn open_peer_memory(&self, peer: DeviceId, memory: Extent) -> Result<bool>;
}

/// Only PyTorch's plug-in shares the cache's pages, and it refuses the simulated device.
fn no_shared_pages() -> Error {
    Error::unavailable("sharing cached memory", "it needs a GPU")
}

/// Work. The memory that it touches must stay mapped, and free of conflicting accesses, until it
/// has finished.
pub trait WorkCalls {
    /// Loads PTX, a cubin or a fatbin.
    fn load_module(&self, image: &[u8]) -> Result<RawModule>;

    /// It may block until every kernel on the device has finished.
    unsafe fn unload_module(&self, module: RawModule) -> Result<()>;

    /// Loads a kernel fully, so that its first launch does not synchronise. `None` if the module
    /// has no kernel of that name. `call_bytes` is the stack that its calls need, where the driver cannot tell.
    unsafe fn load_function(
        &self,
        module: RawModule,
        name: &str,
        call_bytes: Option<usize>,
    ) -> Result<Option<Function>>;

    /// How many blocks of a live function a multiprocessor holds at once in a cooperative launch, whatever the grid's shape.
    unsafe fn blocks_per_multiprocessor(&self, function: &Function, threads: u32, shared_memory: usize) -> Result<u32>;

    /// The copy engine's descriptor of a geometry that suits it. The simulated device has no need of one.
    fn encode_tensor_map(&self, _geometry: &Geometry) -> Result<[u64; 16]> {
        Ok([0; 16])
    }

    unsafe fn launch(&self, origin: Origin, launch: &Launch<'_>) -> Result<()>;

    /// An end on another device must have been opened, unless both ends are on devices.
    unsafe fn copy(&self, origin: Origin, from: Location, to: Location, bytes: usize) -> Result<()>;

    /// Queues stores of 32-bit words to device memory. For a few, it costs the host less than a copy or a launch.
    unsafe fn write_words(&self, origin: Origin, words: &[(DeviceAddress, u32)]) -> Result<()>;
}

/// Graphs. Every handle passed in must be alive and of this driver, and one thread at a time may use a graph.
pub trait GraphCalls {
    fn create_graph(&self) -> Result<RawGraph>;

    /// Its executable must have been destroyed.
    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()>;

    /// Each launch of the graph does `work`, as [`WorkCalls`] would.
    unsafe fn add_work(&self, graph: RawGraph, after: &[RawNode], origin: Origin, work: Work<'_>) -> Result<RawNode>;

    /// Each launch of the graph records an event. The node's event must live until it is given another.
    unsafe fn add_record(&self, graph: RawGraph, after: &[RawNode], event: RawEvent) -> Result<RawNode>;

    /// Turns the work that `stream` is given from now on into nodes. Asking about the stream, making it wait for an
    /// event, and recording on the whole device all fail meanwhile, and spoil the capture.
    unsafe fn begin_capture(&self, graph: RawGraph, after: &[RawNode], stream: RawStream) -> Result<()>;

    /// Returns the nodes that the stream's next work would have followed. **If it fails, the graph is gone.**
    unsafe fn end_capture(&self, stream: RawStream) -> Result<Vec<RawNode>>;

    /// The capture that a stream is under, and its graph, unless there is none or it has been spoiled.
    unsafe fn capture_on(&self, stream: RawStream) -> Result<Option<(CaptureId, RawGraph)>>;

    /// Drops `kept` once the graph and all that were made from it have been destroyed, and their launches have finished. That is
    /// on any thread, and must not call the driver or block.
    unsafe fn keep_with_graph(&self, graph: RawGraph, kept: Box<dyn Send + Sync>) -> Result<()>;

    /// The nodes that `node` has an edge from. The graph must not be under capture.
    unsafe fn parents_of(&self, graph: RawGraph, node: RawNode) -> Result<Vec<RawNode>>;

    /// The edge must be new.
    unsafe fn add_edge(&self, graph: RawGraph, parent: RawNode, child: RawNode) -> Result<()>;

    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExecutable>;

    /// Gives a kernel's node other arguments, for the launches that are queued from now on.
    unsafe fn set_launch(
        &self,
        executable: RawExecutable,
        node: RawNode,
        origin: Origin,
        launch: &Launch<'_>,
    ) -> Result<()>;

    /// Launches that are queued still run.
    unsafe fn destroy_executable(&self, executable: RawExecutable) -> Result<()>;

    /// Gives each of `records` its event, and queues the graph. The events count as recorded when it returns.
    unsafe fn launch_graph(
        &self,
        origin: Origin,
        executable: RawExecutable,
        records: &[(RawNode, RawEvent)],
    ) -> Result<()>;
}

/// Where a piece of work goes, and for the simulator's reports, where it came from.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub raw: RawStream,
    pub stream: StreamId,
    pub caller: &'static std::panic::Location<'static>,
}

#[cfg(not(feature = "cuda"))]
pub fn count_cuda() -> Result<u32> {
    Err(Error::unavailable("CUDA", "this build lacks it; build with `--features cuda`, or use the device `sim`"))
}

#[cfg(not(feature = "cuda"))]
pub fn open_cuda(_ordinal: u32) -> Result<SharedDriver> {
    count_cuda().map(|_| unreachable!("a build without CUDA has no count"))
}
