// What the library offers the adapter. It is no part of the API: `tidegate.h` is.
//
// A function that returns a status leaves the text of a failure for tidegate_last_error. No function that is given to
// the library may throw. A `context` is kept with whatever its call causes.

#pragma once

// Generated from `src/torch` by `cargo run -p tidegate-headers`. Do not edit.

#include <cstddef>
#include <cstdint>

struct CUgraphNode_st;

namespace tg {
using DeviceAddress = void *;
using RawStream = void *;
using Node = CUgraphNode_st *;
using NonZeroUsize = size_t;
template <typename T> using Box = T *;
template <typename T> using MaybeUninit = T;
}

namespace tg {

/// The powers of two that a size can reach.
constexpr static const size_t POWERS = 64;

/// Raise it whenever a function or a type of the adapter's header changes.
constexpr static const uint32_t VERSION = 5;

/// How a call ended. The numbers never change; treat one that is not listed here as a failure.
enum class Status {
  /// It succeeded.
  Ok = 0,
  /// The request does not fit.
  OutOfMemory = 1,
  /// The stream is being captured into a CUDA graph.
  Capturing = 2,
  /// No live block is at that address. Nothing was changed.
  UnknownPointer = 3,
  /// An argument is wrong.
  InvalidArgument = 4,
  /// There is no such device or no driver, or the process has forked or is exiting.
  Unavailable = 5,
  /// One driver call failed. The device still works.
  DriverError = 6,
  /// The device has faulted, and stays so until the process ends.
  Fault = 7,
  /// A bug in tidegate.
  InternalError = 8,
};

/// In the order of PyTorch's `TraceEntry::Action`.
enum class Action : int32_t {
  Alloc,
  FreeRequested,
  FreeCompleted,
  SegmentAlloc,
  SegmentFree,
  SegmentMap,
  SegmentUnmap,
  Snapshot,
  OutOfMemory,
  /// From PyTorch 2.14.
  Annotate,
};

/// The blocks that were live in a pool.
struct Checkpoint;

/// Another process's pages, for as long as a storage here has them.
struct Import;

/// Nodes that the adapter keeps until this thread's next call.
struct NodeList {
  const Node *start;
  size_t count;
};

/// Tells one capture from all others. Zero stands for none.
using CaptureId = uint64_t;

/// The adapter's functions for reading a graph while it is being captured.
struct GraphCalls {
  /// The nodes that a stream's next will follow. It stores their capture, unless the stream is under none.
  NodeList (*last_nodes)(RawStream, CaptureId*);
  NodeList (*dependencies)(Node);
};

struct Settings {
  /// `roundup_power2_divisions`, for the sizes from each power of two to the next.
  size_t divisions[POWERS];
  /// `garbage_collection_threshold`, or zero.
  double collection_threshold;
  /// `per_process_memory_fraction`. As in PyTorch, only the first value counts.
  double memory_fraction;
  const GraphCalls *graph_calls;
  /// `graph_capture_record_stream_reuse`.
  bool reuses_in_capture;
  /// `throw_on_cudamalloc_oom`.
  bool rejects;
};

/// A stream, which is alive during the call that names it.
struct TorchStream {
  RawStream handle;
  int device;
  /// Whether it is one of PyTorch's own, which are never destroyed.
  bool is_permanent;
};

/// A C++ object that passes to the library, which may use and destroy it on any thread. Zeros stand for none.
struct Object {
  void *pointer;
  void (*destroy)(void*);
};

/// A block that has been allocated or freed, and its device's totals afterwards, for PyTorch's profiler.
struct Usage {
  DeviceAddress block;
  size_t bytes;
  int64_t allocated;
  int64_t reserved;
  int device;
};

/// A result, which is written only if the call succeeds.
template<typename T>
using Out = MaybeUninit<T>*;

/// Where a block was allocated, by which PyTorch judges whether a copy of it can be put off.
struct Origin {
  RawStream stream;
  int device;
  CaptureId capture;
  bool is_pooled;
};

/// PyTorch's `MempoolId_t`.
struct PoolId {
  uint64_t first;
  uint64_t second;
};

/// A reservation of an earlier process, as its snapshot gave it.
struct Reservation {
  DeviceAddress start;
  size_t bytes;
  bool is_small;
};

/// A segment, by its place in its reservation.
struct SavedSegment {
  size_t offset;
  size_t bytes;
};

/// Reserves exactly these addresses, or returns false.
using Reserve = bool(*)(DeviceAddress, size_t);

struct MemoryInfo {
  size_t largest_block;
  size_t free;
  /// The limit, or `total` if that is less.
  size_t budget;
  size_t total;
};

struct Stat {
  int64_t current;
  int64_t peak;
  /// The sums of all the increases, and of all the decreases.
  int64_t added;
  int64_t removed;
};

struct BySize {
  Stat all;
  Stat small;
  Stat large;
};

struct CountAndBytes {
  BySize count;
  BySize bytes;
};

struct Counters {
  int64_t retries;
  int64_t ooms;
  int64_t rejections;
  int64_t device_waits;
  int64_t driver_allocations;
  int64_t driver_frees;
};

struct Stats {
  /// The blocks that have not been freed.
  CountAndBytes allocated;
  /// Those, and the freed blocks that wait for a recorded stream.
  CountAndBytes active;
  /// The runs of memory that are held.
  CountAndBytes reserved;
  /// What the active blocks asked for.
  BySize requested;
  Counters counters;
};

struct PoolStats {
  PoolId pool;
  BySize reserved_bytes;
};

/// A list of the adapter's, and its function for adding to it.
template<typename T>
struct List {
  void *target;
  void (*push)(void*, T);
};

/// An allocator of the user's, such as NCCL's, that a pool's pieces come from in place of ours.
struct CustomAllocator {
  Object object;
  /// Gives null if it fails.
  DeviceAddress (*allocate)(const void*, size_t);
  void (*free)(const void*, DeviceAddress);
};

/// Tells whether a request on a stream, from the calling thread, is for a pool.
struct Filter {
  Object object;
  bool (*accepts)(const void*, RawStream);
};

struct HistorySettings {
  bool is_enabled;
  /// For each device. The oldest are dropped.
  size_t most_entries;
  /// A bit for each action that is not to be kept.
  uint32_t skipped;
};

struct Event {
  Action action;
  int device;
  DeviceAddress address;
  size_t bytes;
  RawStream stream;
  PoolId pool;
  /// Microseconds since 1970.
  int64_t time;
};

/// Is called for each event, with its context.
using Tracker = void(*)(const Event*, const void*);

struct Segment {
  int device;
  DeviceAddress address;
  size_t bytes;
  RawStream stream;
  PoolId pool;
  /// Its number among the segments from custom allocators, or -1.
  int32_t custom;
  bool is_large;
};

struct Part {
  size_t bytes;
  size_t requested;
  bool is_allocated;
  bool is_active;
};

/// The adapter's functions that a snapshot is given to, each with `target` and, last, a context.
struct Sink {
  void *target;
  void (*segment)(void*, const Segment*);
  /// The next part of the latest segment.
  void (*part)(void*, const Part*, const void*);
  void (*event)(void*, const Event*, const void*);
  void (*annotation)(void*, const void*);
};

extern "C" {

/// The text of this thread's last failure, which its next one overwrites. It is never null.
const char *tidegate_last_error();

uint32_t tidegate_torch_version();

void tidegate_torch_configure(const Settings *settings);

/// `reclaim` has PyTorch free the blocks that other processes have finished with.
Status tidegate_torch_allocate(NonZeroUsize bytes,
                               TorchStream stream,
                               Object context,
                               void (*reclaim)(),
                               Out<Usage> usage);

Status tidegate_torch_allocate_at(DeviceAddress start,
                                  NonZeroUsize bytes,
                                  TorchStream stream,
                                  Object context,
                                  void (*reclaim)(),
                                  Out<Usage> usage);

Status tidegate_torch_free(DeviceAddress block, Object context, Out<Usage> usage);

Status tidegate_torch_record_stream(DeviceAddress block, TorchStream stream);

/// Returns whether it has given one.
bool tidegate_torch_origin_of(DeviceAddress block, Out<Origin> origin);

Status tidegate_torch_empty_cache(PoolId pool, Object context);

Status tidegate_torch_segment_of(DeviceAddress address, Out<DeviceAddress> start, Out<size_t> bytes);

/// The reserved addresses around one of a segment. A device that has no virtual memory reserves none, and gives zeros.
DeviceAddress tidegate_torch_reservation_of(int device, DeviceAddress address, Out<size_t> bytes);

/// # Safety
/// `segments` must point to `count` of them.
Status tidegate_torch_restore_segments(PoolId pool,
                                       TorchStream stream,
                                       Reservation reservation,
                                       const SavedSegment *segments,
                                       size_t count,
                                       Reserve reserve,
                                       Object context);

Status tidegate_torch_memory_info(int device, Out<MemoryInfo> info);

Status tidegate_torch_set_fraction(int device, double fraction);

/// Whether a request for `bytes`, which has just not fitted, was counted as rejected.
bool tidegate_torch_was_rejected(int device, size_t bytes);

/// Neither this nor the resets open a device.
Status tidegate_torch_stats(int device, Out<Stats> stats);

void tidegate_torch_pool_stats(int device, List<PoolStats> pools);

void tidegate_torch_reset_peaks(int device);

void tidegate_torch_reset_sums(int device);

/// Makes the pool if need be, and adds a user.
Status tidegate_torch_hold_pool(int device, PoolId pool, CustomAllocator custom);

Status tidegate_torch_release_pool(int device, PoolId pool);

Status tidegate_torch_pool_users(int device, PoolId pool, Out<size_t> users);

Status tidegate_torch_set_use_on_oom(int device, PoolId pool, bool use_on_oom);

Status tidegate_torch_set_no_split(int device, PoolId pool);

/// Sends the requests that `filter` accepts to the pool, which it makes if need be, and adds a user. `captured` is null,
/// unless the route is for a capture of that stream.
Status tidegate_torch_begin_route(int device,
                                  PoolId pool,
                                  Filter filter,
                                  const TorchStream *captured);

Status tidegate_torch_end_route(int device, PoolId pool);

/// `current` is the current stream of the device that a capture has just begun on.
Status tidegate_torch_mark_capture(TorchStream current);

void tidegate_torch_unmark_capture(int device);

bool tidegate_torch_has_marked_capture(int device);

Status tidegate_torch_checkpoint(int device, PoolId pool, Out<Box<Checkpoint>> checkpoint);

void tidegate_torch_checkpoint_blocks(const Checkpoint *checkpoint, List<DeviceAddress> blocks);

Status tidegate_torch_restore(int device, const Checkpoint *checkpoint, Object context, Out<Box<Checkpoint>> before);

void tidegate_torch_drop_checkpoint(Box<Checkpoint> _checkpoint);

/// # Safety
/// `name` must be a C string.
Status tidegate_torch_add_group(const char *name, Out<uint32_t> group);

/// Sends the calling thread's requests to `group`, and returns the one that they went to.
uint32_t tidegate_torch_switch_group(uint32_t group);

uint32_t tidegate_torch_group_of(DeviceAddress block);

Status tidegate_torch_sleep(uint32_t group, bool discard, Object context);

Status tidegate_torch_wake(uint32_t group, Object context);

void tidegate_torch_set_history(HistorySettings settings, bool clear);

void tidegate_torch_set_tracker(Tracker tracker);

void tidegate_torch_annotate(Object annotation);

/// Adds an entry for a live block, which has `context`.
Status tidegate_torch_annotate_block(DeviceAddress block, Object context);

/// Shows `contexts` that of a live block's allocation, if it has one.
void tidegate_torch_context_of(DeviceAddress block, List<const void*> contexts);

Status tidegate_torch_snapshot(PoolId pool, bool with_history, const Sink *sink);

/// Gives no handle for a block from a pool's custom allocator, and `offset` is then into what that gave.
Status tidegate_torch_share(DeviceAddress block, List<uint8_t> handle, Out<size_t> offset);

/// # Safety
/// `handle` must have `length` bytes.
Status tidegate_torch_import(int device,
                             const char *handle,
                             size_t length,
                             Out<DeviceAddress> start,
                             Out<Box<Import>> import);

void tidegate_torch_drop_import(Box<Import> import);

Status tidegate_torch_enable_peer(int reader, int owner);

}  // extern "C"

}  // namespace tg
