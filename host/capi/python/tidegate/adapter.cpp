// PyTorch 2.11's allocator interface is a C++ class. This is its subclass, and only translates: every decision is
// made in Rust, behind adapter.h. `_adapter.py` compiles it against the PyTorch that is installed.

#include "adapter.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <unordered_set>

// From ATen/cuda/CUDAContextLight.h, which needs the headers of every CUDA library.
namespace at::cuda {
struct WorkspaceMapWithMutex {
  std::map<std::tuple<void*, void*>, at::DataPtr> map;
  std::shared_mutex mutex;
};
C10_IMPORT WorkspaceMapWithMutex& cublas_handle_stream_to_workspace();
C10_IMPORT WorkspaceMapWithMutex& cublaslt_handle_stream_to_workspace();
} // namespace at::cuda

namespace {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::CachingDeviceAllocator::AnnotationEntry;
using c10::cuda::CUDAStream;
using tg::Status;

// ---- Values ----

void check(Status status) {
  TORCH_CHECK(status == Status::Ok, tg::tidegate_last_error());
}

// For what destructors call. They also run in a forked child, and after the driver has gone.
void check_if_available(Status status) {
  check(status == Status::Unavailable ? Status::Ok : status);
}

tg::PoolId to_pool(MempoolId_t id) {
  return {id.first, id.second};
}

c10::Device gpu(int index) {
  return {c10::kCUDA, static_cast<DeviceIndex>(index)};
}

// The identity of one of PyTorch's own streams is zero or odd. That of another library's is its handle.
tg::TorchStream to_stream(CUDAStream stream) {
  return {stream.stream(), stream.device_index(), stream.id() == 0 || stream.id() % 2 != 0};
}

template <class T>
tg::Object give(T value) {
  return {new T(std::move(value)), [](void* pointer) { delete static_cast<T*>(pointer); }};
}

template <class T>
const T& as(const void* pointer) {
  return *static_cast<const T*>(pointer);
}

template <class Container>
constexpr auto append = [](void* target, auto value) { static_cast<Container*>(target)->push_back(value); };

// Calls PyTorch's or a user's code from Rust, which no exception may cross.
template <class Call>
auto or_default(Call call) noexcept -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tidegate: a callback failed: %s\n", error.what());
    return decltype(call())();
  }
}

// Callbacks that are only ever added. A caller gets a copy, so that one of them may add another.
template <class Callback>
class Callbacks {
 public:
  void add(Callback callback) {
    std::lock_guard lock(mutex_);
    all_.push_back(std::move(callback));
  }

  std::vector<Callback> copy() {
    std::lock_guard lock(mutex_);
    return all_;
  }

 private:
  std::mutex mutex_;
  std::vector<Callback> all_;
};

// ---- History ----

// Where a call came from. The library keeps it with whatever the call causes.
struct Context {
  std::shared_ptr<c10::GatheredContext> stack;
  bool is_for_events = false;
  std::string compile_context = "N/A", user_metadata;
};

std::atomic<bool> is_recording{false};
std::atomic<RecordContext> stacks_for{RecordContext::NEVER};
std::atomic<CreateContextFn> gather_stack{nullptr};
thread_local std::vector<std::string> compile_contexts;
thread_local std::string user_metadata;

// Tensors are still freed while statics are being destroyed, so these never are.
auto& observers = *new Callbacks<OutOfMemoryObserver>;
auto& trackers = *new Callbacks<AllocatorTraceTracker>;

// It may take Python's lock, so it comes before any call into the library.
tg::Object gather_context(RecordContext level) {
  if (!is_recording) {
    return {};
  }
  const auto gather = gather_stack.load();
  return give(Context{
      gather && stacks_for >= level ? gather() : nullptr,
      stacks_for >= RecordContext::ALLOC,
      compile_contexts.empty() ? "N/A" : compile_contexts.back(),
      user_metadata});
}

TraceEntry to_entry(const tg::Event& event, const void* gathered) {
  const Context context = gathered ? as<Context>(gathered) : Context{};
  return {
      static_cast<TraceEntry::Action>(event.action), gpu(event.device).index(), reinterpret_cast<size_t>(event.address),
      event.bytes, event.stream, {event.pool.first, event.pool.second}, c10::getApproximateTime(),
      context.is_for_events ? context.stack : nullptr, context.compile_context, context.user_metadata};
}

void add_segment(void* target, const tg::Segment* segment) noexcept {
  auto& info = static_cast<SnapshotInfo*>(target)->segments.emplace_back();
  info.device = gpu(segment->device).index();
  info.address = reinterpret_cast<size_t>(segment->address);
  info.total_size = segment->bytes;
  info.stream = segment->stream;
  info.is_large = segment->is_large;
  info.is_expandable = segment->custom < 0;
  info.registration_counter = segment->custom;
  info.owner_private_pool_id = {segment->pool.first, segment->pool.second};
}

void add_part(void* target, const tg::Part* part, const void* context) noexcept {
  auto& segment = static_cast<SnapshotInfo*>(target)->segments.back();
  const auto stack = context ? as<Context>(context).stack : nullptr;
  segment.blocks.push_back({part->bytes, part->requested, 0, part->is_allocated, part->is_active, stack});
  segment.requested_size += part->requested;
  segment.allocated_size += part->is_allocated ? part->bytes : 0;
  segment.active_size += part->is_active ? part->bytes : 0;
}

void add_event(void* target, const tg::Event* event, const void* context) noexcept {
  auto& trace = static_cast<SnapshotInfo*>(target)->device_traces.at(event->device);
  trace.emplace_back(to_entry(*event, context)).time_.t_ = event->time;
}

void add_annotation(void* target, const void* annotation) noexcept {
  static_cast<SnapshotInfo*>(target)->external_annotations.push_back(as<AnnotationEntry>(annotation));
}

// ---- PyTorch's settings ----

using c10::CachingAllocator::AcceleratorAllocatorConfig;

tg::NodeList last_nodes(void* stream, uint64_t* capture) noexcept {
  return or_default([&] {
    auto status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    const cudaGraphNode_t* nodes = nullptr;
    size_t count = 0;
#if CUDART_VERSION >= 13000
    C10_CUDA_CHECK(cudaStreamGetCaptureInfo(cudaStream_t(stream), &status, &id, nullptr, &nodes, nullptr, &count));
#else
    C10_CUDA_CHECK(cudaStreamGetCaptureInfo(cudaStream_t(stream), &status, &id, nullptr, &nodes, &count));
#endif
    if (status != cudaStreamCaptureStatusActive) {
      return tg::NodeList{};
    }
    *capture = id;
    return tg::NodeList{nodes, count};
  });
}

tg::NodeList dependencies(cudaGraphNode_t node) noexcept {
  return or_default([&] {
    thread_local std::vector<cudaGraphNode_t> nodes;
    size_t count = 0;
    const auto get = [&](cudaGraphNode_t* into) {
#if CUDART_VERSION >= 13000
      std::vector<cudaGraphEdgeData> edges(count);
      C10_CUDA_CHECK(cudaGraphNodeGetDependencies(node, into, into ? edges.data() : nullptr, &count));
#else
      C10_CUDA_CHECK(cudaGraphNodeGetDependencies(node, into, &count));
#endif
    };
    get(nullptr);
    nodes.resize(count);
    if (count > 0) {
      get(nodes.data());
    }
    return tg::NodeList{nodes.data(), count};
  });
}

// Reading `backend:native` fails an assertion if the allocator has another name meanwhile.
thread_local bool is_reading_settings = false;

template <class Read>
void read_settings(Read read) {
  is_reading_settings = true;
  const auto done = c10::make_scope_exit([] { is_reading_settings = false; });
  read();
}

// Passes on the settings that PyTorch has read.
void configure() {
  static const tg::GraphCalls graph_calls{last_nodes, dependencies};
  tg::Settings settings{};
  for (size_t power = 0; power < std::size(settings.divisions); power++) {
    settings.divisions[power] = AcceleratorAllocatorConfig::roundup_power2_divisions(size_t{1} << power);
  }
  settings.collection_threshold = AcceleratorAllocatorConfig::garbage_collection_threshold();
  settings.graph_calls = CUDAAllocatorConfig::graph_capture_record_stream_reuse() ? &graph_calls : nullptr;
  settings.memory_fraction = CUDAAllocatorConfig::per_process_memory_fraction();
  tg::tidegate_torch_configure(&settings);
}

// Warns of each setting in `text` that can have no effect, once.
void warn_of_ignored_settings(const std::string& text) {
  static std::mutex mutex;
  static std::unordered_set<std::string> warned;
  const auto is_new = [](const std::string& key) {
    const std::lock_guard lock(mutex);
    return warned.insert(key).second;
  };
  const c10::CachingAllocator::ConfigTokenizer words(text);
  for (size_t i = 0; i + 2 < words.size(); i++) {
    const auto& key = words[i];
    const bool shapes_segments =
        key == "max_split_size_mb" || key == "max_non_split_rounding_mb" || key == "large_segment_size_mb";
    if (shapes_segments && is_new(key)) {
      TORCH_WARN("tidegate has no segments to split or size, so ", key, " has no effect");
    } else if (key == "expandable_segments" && words[i + 2] == "False" && is_new(key)) {
      TORCH_WARN("tidegate's memory is always expandable, despite expandable_segments:False; see tidegate.ipc_pool()");
    }
  }
}

// ---- Blocks ----

void trace_allocation(void* block) {
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
  }
}

void trace_free(void* block) {
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
  }
}

// While caching is off, blocks come straight from CUDA and are in no statistic. It may be on again when one is freed.
class Uncached {
 public:
  void* allocate(size_t bytes) {
    void* block = nullptr;
    C10_CUDA_CHECK(cudaMalloc(&block, bytes));
    std::lock_guard lock(mutex_);
    return *blocks_.insert(block).first;
  }

  // False if it is not one of them.
  bool free(void* block) {
    if (std::lock_guard lock(mutex_); blocks_.erase(block) == 0) {
      return false;
    }
    C10_CUDA_CHECK(cudaFree(block));
    return true;
  }

 private:
  std::mutex mutex_;
  std::unordered_set<void*> blocks_;
};

auto& uncached = *new Uncached;
std::atomic<bool> is_caching{true};

void reclaim() noexcept {
  for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    or_default([&] { return c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute(); });
  }
}

tg::MemoryInfo memory_info(int device) {
  tg::MemoryInfo info;
  check(tg::tidegate_torch_memory_info(device, &info));
  return info;
}

// Batch-size finders look for the first words.
[[noreturn]] void throw_out_of_memory(size_t bytes, int device) {
  const std::string cause = tg::tidegate_last_error();
  const auto info = memory_info(device);
  tg::Stats stats;
  check(tg::tidegate_torch_stats(device, &stats));
  c10::reportOutOfMemoryToProfiler(
      static_cast<int64_t>(bytes), stats.allocated.bytes.all.current, stats.reserved.bytes.all.current, gpu(device));
  for (const auto& observe : observers.copy()) {
    observe(device, bytes, info.budget, info.free);
  }
  TORCH_CHECK_WITH(
      OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", c10::CachingAllocator::format_size(bytes), ". ",
      cause);
}

void* allocate_on(size_t bytes, tg::TorchStream stream) {
  if (bytes == 0) {
    return nullptr;
  }
  static const bool never_caches = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  if (never_caches || !is_caching) {
    void* block = uncached.allocate(bytes);
    trace_allocation(block);
    return block;
  }
  tg::Usage usage;
  const auto status = tg::tidegate_torch_allocate(bytes, stream, gather_context(RecordContext::STATE), reclaim, &usage);
  if (status == Status::OutOfMemory) {
    throw_out_of_memory(bytes, stream.device);
  }
  check(status);
  c10::reportMemoryUsageToProfiler(usage.block, usage.bytes, usage.allocated, usage.reserved, gpu(usage.device));
  trace_allocation(usage.block);
  return usage.block;
}

void free_block(void* block) {
  if (!block) {
    return;
  }
  tg::Usage usage;
  // A free with no context has that of its allocation.
  const auto context = stacks_for == RecordContext::ALLOC ? tg::Object{} : gather_context(RecordContext::ALL);
  const auto status = tg::tidegate_torch_free(block, context, &usage);
  if (status == Status::Unavailable) { // A forked child has no device.
    return;
  }
  if (status != Status::UnknownPointer || !uncached.free(block)) {
    check(status);
    c10::reportMemoryUsageToProfiler(
        block, -static_cast<int64_t>(usage.bytes), usage.allocated, usage.reserved, gpu(usage.device));
  }
  trace_free(block);
}

c10::CachingAllocator::StatArray to_stats(const tg::BySize& stats) {
  const auto one = [](tg::Stat it) { return c10::CachingAllocator::Stat{it.current, it.peak, it.added, it.removed}; };
  return {one(stats.all), one(stats.small), one(stats.large)};
}

// ---- Private pools ----

using Filter = std::function<bool(cudaStream_t)>;

struct CustomAllocator {
  std::shared_ptr<CUDAAllocator> allocator;
  DeviceIndex device;

  static void* allocate(const void* self, size_t bytes) noexcept {
    return or_default([&] {
      const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      const c10::cuda::CUDAGuard guard(as<CustomAllocator>(self).device);
      return as<CustomAllocator>(self).allocator->raw_alloc(bytes);
    });
  }

  static void free(const void* self, void* memory) noexcept {
    or_default([&] {
      const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      const c10::cuda::CUDAGuard guard(as<CustomAllocator>(self).device);
      as<CustomAllocator>(self).allocator->raw_delete(memory);
    });
  }
};

struct Checkpoint final : AllocatorState {
  tg::Checkpoint* handle = nullptr;

  ~Checkpoint() override {
    if (handle) {
      tg::tidegate_torch_drop_checkpoint(handle);
    }
  }

  std::vector<void*> blocks() const {
    std::vector<void*> blocks;
    tg::tidegate_torch_checkpoint_blocks(handle, {&blocks, append<decltype(blocks)>});
    return blocks;
  }
};

// ---- Groups ----

// PyTorch allocates a workspace for cuBLAS at a stream's first product, and uses it for all the later ones. One that lies
// in a group is put aside while the thread is outside that group, or other models would use it while it sleeps. It is not
// freed, since the group's graphs have its address.
class Workspaces {
 public:
  explicit Workspaces(at::cuda::WorkspaceMapWithMutex& in_use) : in_use_(in_use) {}

  void switch_group(uint32_t from, uint32_t to) {
    const std::lock_guard lock(in_use_.mutex);
    for (auto next = in_use_.map.begin(); from != 0 && next != in_use_.map.end();) {
      const auto workspace = next++;
      if (tg::tidegate_torch_group_of(workspace->second.get()) == from) {
        put_aside_[from].insert(in_use_.map.extract(workspace));
      }
    }
    in_use_.map.merge(put_aside_[to]);
  }

 private:
  at::cuda::WorkspaceMapWithMutex& in_use_;
  std::map<uint32_t, std::multimap<std::tuple<void*, void*>, at::DataPtr>> put_aside_;
};

// The context of a sleep or a wake. Its events have `label` in place of the user's metadata.
tg::Object labelled_context(const char* label) noexcept {
  const auto outer = std::exchange(user_metadata, label);
  const auto restore = c10::make_scope_exit([&] { user_metadata = outer; });
  return or_default([] { return gather_context(RecordContext::ALLOC); });
}

// ---- The class ----

class Allocator final : public CUDAAllocator {
 public:
  std::string name() override { return is_reading_settings ? "native" : "tidegate"; }
  bool initialized() override { return device_count_ > 0; }
  bool isEnabled() const override { return is_caching; }
  void enable(bool value) override { is_caching = value; }

  // Programs set the environment as late as this.
  void init(int device_count) override {
    read_settings(CUDAAllocatorConfig::instance);
    for (const char* variable : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
      warn_of_ignored_settings(c10::utils::get_env(variable).value_or(""));
    }
    warn_of_ignored_settings(c10::CachingAllocator::getAllocatorSettings());
    configure();
    device_count_ = device_count;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    void* block = allocate_on(bytes, to_stream(stream));
    return {block, block, free_block, stream.device()};
  }

  void* raw_alloc(size_t bytes) override { return allocate_on(bytes, to_stream(c10::cuda::getCurrentCUDAStream())); }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t handle) override {
    const auto current = to_stream(c10::cuda::getCurrentCUDAStream());
    return allocate_on(bytes, {handle, current.device, current.is_permanent && handle == current.handle});
  }

  void raw_delete(void* block) override { free_block(block); }
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& block, CUDAStream stream) override {
    if (block.get()) {
      check(tg::tidegate_torch_record_stream(block.get(), to_stream(stream)));
    }
  }

  void emptyCache(MempoolId_t pool) override {
    check_if_available(tg::tidegate_torch_empty_cache(to_pool(pool), gather_context(RecordContext::ALL)));
  }

  void cacheInfo(DeviceIndex device, size_t* largest) override {
    *largest = std::max(*largest, memory_info(device).largest_block);
  }

  void* getBaseAllocation(void* address, size_t* size) override {
    void* start;
    size_t bytes;
    check(tg::tidegate_torch_segment_of(address, &start, size ? size : &bytes));
    return start;
  }

  double getMemoryFraction(DeviceIndex device) override {
    const auto info = memory_info(device);
    return static_cast<double>(info.budget) / static_cast<double>(info.total);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(tg::tidegate_torch_set_fraction(device, fraction));
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override { observers.add(std::move(observer)); }

  // Statistics

  DeviceStats getDeviceStats(DeviceIndex device) override {
    tg::Stats ours;
    check(tg::tidegate_torch_stats(checked(device), &ours));
    DeviceStats stats;
    stats.allocation = to_stats(ours.allocated.count);
    stats.allocated_bytes = to_stats(ours.allocated.bytes);
    stats.active = to_stats(ours.active.count);
    stats.active_bytes = to_stats(ours.active.bytes);
    stats.segment = to_stats(ours.reserved.count);
    stats.reserved_bytes = to_stats(ours.reserved.bytes);
    stats.requested_bytes = to_stats(ours.requested);
    stats.num_alloc_retries = ours.counters.retries;
    stats.num_ooms = ours.counters.ooms;
    stats.num_sync_all_streams = ours.counters.device_waits;
    stats.num_device_alloc = ours.counters.driver_allocations;
    stats.num_device_free = ours.counters.driver_frees;
    stats.max_split_size = -1;
    return stats;
  }

  void resetPeakStats(DeviceIndex device) override { tg::tidegate_torch_reset_peaks(checked(device)); }
  void resetAccumulatedStats(DeviceIndex device) override { tg::tidegate_torch_reset_sums(checked(device)); }

  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::vector<StreamSegmentSize> sizes;
    for (const auto& segment : snapshot({0, 0}, false).segments) {
      if (segment.device == device && segment.is_expandable) {
        sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), !segment.is_large, segment.total_size);
      }
    }
    return sizes;
  }

  // Private pools

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> own) override {
    const auto object = own && own.get() != this ? give(CustomAllocator{std::move(own), device}) : tg::Object{};
    const tg::CustomAllocator custom{object, CustomAllocator::allocate, CustomAllocator::free};
    check(tg::tidegate_torch_hold_pool(device, to_pool(pool), custom));
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    check_if_available(tg::tidegate_torch_release_pool(device, to_pool(pool)));
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    size_t users;
    check(tg::tidegate_torch_pool_users(device, to_pool(pool), &users));
    return static_cast<int>(users);
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use_on_oom) override {
    check_if_available(tg::tidegate_torch_set_use_on_oom(device, to_pool(pool), use_on_oom));
  }

  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    check(tg::tidegate_torch_set_no_split(device, to_pool(pool)));
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Filter filter) override {
    // PyTorch does not say what the route is for. But only a graph's filter refuses the current stream: it wants the
    // capture, which has yet to begin.
    const auto current = c10::cuda::getCurrentCUDAStream(device);
    const bool is_capture = !filter(current.stream()) || is_capturing(current);
    const auto accepts = [](const void* filter, void* stream) {
      return or_default([&] { return as<Filter>(filter)(static_cast<cudaStream_t>(stream)); });
    };
    const auto stream = to_stream(current);
    check(tg::tidegate_torch_begin_route(
        device, to_pool(pool), {give(std::move(filter)), accepts}, is_capture ? &stream : nullptr));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    check(tg::tidegate_torch_end_route(device, to_pool(pool)));
  }

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool) override {
    auto checkpoint = std::make_shared<Checkpoint>();
    check(tg::tidegate_torch_checkpoint(device, to_pool(pool), &checkpoint->handle));
    return checkpoint;
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<AllocatorState> state) override {
    const auto* wanted = dynamic_cast<const Checkpoint*>(state.get());
    TORCH_CHECK(wanted, "tidegate: the checkpoint is of another allocator");
    Checkpoint before;
    check(tg::tidegate_torch_restore(device, wanted->handle, gather_context(RecordContext::STATE), &before.handle));
    CheckpointDelta delta{before.blocks(), {}};
    for (void* block : wanted->blocks()) {
      delta.dataptrs_allocd.emplace_back(block, block, free_block, gpu(device));
    }
    return delta;
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool, const std::unordered_set<void*>& expected)
      override {
    Checkpoint now;
    check(tg::tidegate_torch_checkpoint(device, to_pool(pool), &now.handle));
    const auto live = now.blocks();
    return std::unordered_set<void*>(live.begin(), live.end()) == expected;
  }

  // History

  bool isHistoryEnabled() override { return is_recording; }

  void recordHistory(
      bool enabled, CreateContextFn gather, size_t most_entries, RecordContext when, bool clear,
      const std::vector<std::string>& skipped) override {
    tg::HistorySettings settings{enabled, most_entries, 0};
    for (const auto& action : skipped) {
      settings.skipped |= 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
    }
    gather_stack = gather;
    stacks_for = when;
    is_recording = enabled;
    tg::tidegate_torch_set_history(settings, clear);
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    if (is_recording) {
      AnnotationEntry annotation(c10::cuda::current_device(), {});
      annotation.time_.t_ = c10::getTime() / 1000;
      annotation.metadata_.insert(metadata.begin(), metadata.end());
      tg::tidegate_torch_annotate(give(std::move(annotation)));
    }
  }

  void pushCompileContext(std::string& context) override { compile_contexts.push_back(context); }

  void popCompileContext() override {
    if (!compile_contexts.empty()) {
      compile_contexts.pop_back();
    }
  }

  void setUserMetadata(const std::string& metadata) override { user_metadata = metadata; }
  std::string getUserMetadata() override { return user_metadata; }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    // NCCL would register every segment once and for all, but ours grow and shrink by the page.
    for (auto name : {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
      TORCH_CHECK(
          c10::utils::check_env(name) != true, "tidegate does not support ", name,
          "; register a MemPool that has NCCL's allocator");
    }
    trackers.add(std::move(tracker));
    tg::tidegate_torch_set_tracker([](const tg::Event* event, const void* context) {
      for (const auto& track : trackers.copy()) {
        or_default([&] { track(to_entry(*event, context)); });
      }
    });
  }

  SnapshotInfo snapshot(MempoolId_t pool, bool with_history) override {
    SnapshotInfo info{};
    info.device_traces.resize(with_history ? c10::cuda::device_count() : 0);
    info.config_metadata.max_split_size = SIZE_MAX;
    info.config_metadata.expandable_segments = true;
    const tg::Sink sink{&info, add_segment, add_part, add_event, add_annotation};
    check(tg::tidegate_torch_snapshot(to_pool(pool), with_history, &sink));
    return info;
  }

  // Other processes and devices

  ShareableHandle shareIpcHandle(void* block) override {
    std::string handle;
    size_t offset;
    check(tg::tidegate_torch_share(block, {&handle, append<std::string>}, &offset));
    if (handle.empty()) {
      cudaIpcMemHandle_t plain;
      C10_CUDA_CHECK(cudaIpcGetMemHandle(&plain, static_cast<char*>(block) - offset));
      handle.assign(plain.reserved, sizeof plain.reserved);
    }
    return {static_cast<ptrdiff_t>(offset), handle};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (handle.rfind("tidegat", 0) != 0) {
      static std::once_flag is_ready;
      std::call_once(is_ready, [&] { pytorchs_own_.init(c10::cuda::device_count()); });
      return pytorchs_own_.getIpcDevPtr(std::move(handle));
    }
    void* start;
    tg::Import* import;
    check(tg::tidegate_torch_import(c10::cuda::current_device(), handle.data(), handle.size(), &start, &import));
    return {start, [import](void*) { tg::tidegate_torch_drop_import(import); }};
  }

  void enablePeerAccess(DeviceIndex reader, DeviceIndex owner) override {
    // This is for memory that is not ours, which PyTorch's kernels may now touch too.
    const c10::cuda::CUDAGuard guard(reader);
    const auto status = cudaDeviceEnablePeerAccess(owner, 0);
    if (status == cudaErrorPeerAccessAlreadyEnabled) {
      C10_CUDA_CLEAR_ERROR();
    } else {
      C10_CUDA_CHECK(status);
    }
    check(tg::tidegate_torch_enable_peer(reader, owner));
  }

  cudaError_t memcpyAsync(
      void* to, int to_device, const void* from, int from_device, size_t bytes, cudaStream_t stream,
      bool has_peer_access) override {
    return has_peer_access || to_device == from_device
        ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)
        : cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

 private:
  static bool is_capturing(CUDAStream stream) {
    auto status = cudaStreamCaptureStatusNone;
    if (stream.stream()) { // The default stream never is.
      C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
    }
    return status != cudaStreamCaptureStatusNone;
  }

  static int checked(DeviceIndex device) {
    TORCH_CHECK(0 <= device && device < c10::cuda::device_count(), "Invalid device argument ", int{device});
    return device;
  }

  // It opens the memory of a process that does not use tidegate.
  CUDAAllocator& pytorchs_own_ = *get();
  std::atomic<int> device_count_{0};
};

} // namespace

// Whether the library that has been loaded is the one that this was written for.
extern "C" [[gnu::visibility("default")]] bool tidegate_adapter_matches() {
  return tg::tidegate_torch_version() == tg::VERSION;
}

// False if PyTorch has begun to use another allocator.
extern "C" [[gnu::visibility("default")]] bool tidegate_adapter_install() {
  static auto& allocator = *new Allocator;
  try {
    torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({&allocator, [](auto*) {}});
  } catch (const c10::Error&) {
    return false;
  }
  c10::SetAllocator(c10::kCUDA, &allocator); // `torch.accelerator` looks here.
  auto& on_change = AcceleratorAllocatorConfig::getConfigParserHook();
  on_change = [parse = on_change](const std::string& text) {
    read_settings([&] { parse(text); });
    warn_of_ignored_settings(text);
    if (allocator.initialized()) {
      configure();
    }
  };
  return true;
}

// Returns the group that the thread was in.
extern "C" [[gnu::visibility("default")]] uint32_t tidegate_adapter_switch_group(uint32_t group) {
  static auto& cublas = *new Workspaces(at::cuda::cublas_handle_stream_to_workspace());
  static auto& cublaslt = *new Workspaces(at::cuda::cublaslt_handle_stream_to_workspace());
  const auto outer = tg::tidegate_torch_switch_group(group);
  cublas.switch_group(outer, group);
  cublaslt.switch_group(outer, group);
  return outer;
}

extern "C" [[gnu::visibility("default")]] Status tidegate_adapter_sleep(uint32_t group, bool discard, const char* label) {
  reclaim();
  return tg::tidegate_torch_sleep(group, discard, labelled_context(label));
}

extern "C" [[gnu::visibility("default")]] Status tidegate_adapter_wake(uint32_t group, const char* label) {
  reclaim();
  return tg::tidegate_torch_wake(group, labelled_context(label));
}

// The allocator of `tidegate.ipc_pool`.
extern "C" [[gnu::visibility("default")]] void* tidegate_adapter_allocate_plain(size_t bytes) {
  void* memory = nullptr;
  if (cudaMalloc(&memory, bytes) != cudaSuccess) {
    C10_CUDA_CLEAR_ERROR();
  }
  return memory;
}

extern "C" [[gnu::visibility("default")]] void tidegate_adapter_free_plain(void* memory) {
  C10_CUDA_CHECK_WARN(cudaFree(memory));
}
