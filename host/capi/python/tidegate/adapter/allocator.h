// The methods that every version of PyTorch has.

#pragma once

#include "blocks.h"
#include "pools.h"
#include "settings.h"

#include <algorithm>

namespace {

class Allocator : public CUDAAllocator {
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
    return allocate_on(bytes, to_stream(handle));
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

  DeviceStats getDeviceStats(DeviceIndex device) override { return to_stats(stats_of(checked(device))); }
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
    // PyTorch's own allocator has no memory, but it knows which settings this version shows.
    SnapshotInfo info{};
    info.config_metadata = pytorchs_own_.snapshot(pool, false).config_metadata;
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

  // It opens the memory of a process that does not use tidegate.
  CUDAAllocator& pytorchs_own_ = *get();
  std::atomic<int> device_count_{0};
};

} // namespace
