// The methods and figures that PyTorch has added since 2.11, by version.

#pragma once

#include "allocator.h"

#include <cuda.h>
#include <torch/headeronly/version.h>

namespace {

class LaterAllocator final : public Allocator {
 public:
#if TORCH_VERSION_MINOR >= 12
  void attachOomRejectionObserver(OomRejectionObserver observer) override {
    rejection_observers.add(std::move(observer));
  }

  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* block) override {
    Context context;
    const auto keep = [](void* target, const void* found) { *static_cast<Context*>(target) = as<Context>(found); };
    tg::tidegate_torch_context_of(const_cast<void*>(block), {&context, keep});
    return context.stack;
  }
#endif

#if TORCH_VERSION_MINOR >= 13
  void markCaptureBegin(DeviceIndex device) override {
    check(tg::tidegate_torch_mark_capture(to_stream(c10::cuda::getCurrentCUDAStream(device))));
  }

  void markCaptureEnd(DeviceIndex device) override { tg::tidegate_torch_unmark_capture(device); }

  c10::DataPtr allocateWithAddress(size_t bytes, void* start) override {
    TORCH_CHECK(start || bytes == 0, "tidegate: cannot allocate at the null address");
    const auto stream = c10::cuda::getCurrentCUDAStream();
    void* block = allocate_on(bytes, to_stream(stream), start);
    return {block, block, free_block, stream.device()};
  }
#endif

#if TORCH_VERSION_MINOR >= 14
  static_assert(static_cast<int>(tg::Action::Annotate) == TraceEntry::ANNOTATE);

  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void* block, const std::string& metadata) override {
    check(tg::tidegate_torch_annotate_block(const_cast<void*>(block), labelled_context(metadata)));
  }
#endif

#if TORCH_VERSION_MINOR >= 16
  bool isCaptureContext(DeviceIndex device) override {
    return tg::tidegate_torch_has_marked_capture(device) && CUDAAllocator::isCaptureContext(device);
  }

  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* block) const override {
    tg::Origin origin;
    if (!tg::tidegate_torch_origin_of(const_cast<void*>(block), &origin)) {
      return std::nullopt;
    }
    const auto stream = c10::cuda::getStreamFromExternal(cudaStream_t(origin.stream), gpu(origin.device).index());
    return c10::AllocationStreamInfo{stream, origin.capture, origin.is_pooled};
  }

  // Its callers now rely on the order of the current stream, which may be under capture.
  void copy_data(void* to, const void* from, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
  }

  // It also gives what restoreExpandableSegment needs.
  SnapshotInfo snapshot(MempoolId_t pool, bool with_history) override {
    auto info = Allocator::snapshot(pool, with_history);
    for (auto& segment : info.segments) {
      if (segment.is_expandable) {
        auto* address = reinterpret_cast<void*>(segment.address);
        auto* base = tg::tidegate_torch_reservation_of(segment.device, address, &segment.expandable_reservation_size);
        segment.expandable_segment_base = reinterpret_cast<size_t>(base);
        segment.expandable_segment_size = c10::CachingAllocator::kSmallBuffer;
      }
    }
    return info;
  }

  // The library chooses the sizes of its own pages, and can share any of them.
  void restoreExpandableSegment(
      DeviceIndex device, cudaStream_t handle, MempoolId_t pool, bool is_small, size_t address, size_t reserved_bytes,
      size_t /*page_bytes*/, Expandable_Segments_Handle_Type handle_type,
      const std::vector<std::pair<size_t, size_t>>& mapped) override {
    TORCH_CHECK(
        handle_type != Expandable_Segments_Handle_Type::FABRIC_HANDLE,
        "tidegate: the segment was saved with fabric handles, which tidegate's pages do not have");
    std::vector<tg::SavedSegment> segments;
    size_t total = 0;
    for (const auto& [offset, bytes] : mapped) {
      segments.push_back({offset, bytes});
      total += bytes;
    }
    const c10::cuda::CUDAGuard guard(device);
    const auto status = tg::tidegate_torch_restore_segments(
        to_pool(pool), to_stream(handle), {reinterpret_cast<void*>(address), reserved_bytes, is_small}, segments.data(),
        segments.size(), reserve_exactly, gather_context(RecordContext::STATE));
    check_allocation(status, total, device);
  }

  // The driver takes an address only as a hint.
  static bool reserve_exactly(void* start, size_t bytes) noexcept {
    const auto wanted = reinterpret_cast<CUdeviceptr>(start);
    CUdeviceptr given = 0;
    if (cuMemAddressReserve(&given, bytes, 0, wanted, 0) != CUDA_SUCCESS) {
      return false;
    }
    if (given != wanted) {
      cuMemAddressFree(given, bytes);
    }
    return given == wanted;
  }
#endif

#if TORCH_VERSION_MINOR >= 12
  DeviceStats getDeviceStats(DeviceIndex device) override {
    const auto ours = stats_of(checked(device));
    auto stats = to_stats(ours);
    stats.num_oom_rejections = ours.counters.rejections;
#if TORCH_VERSION_MINOR >= 13
    std::vector<tg::PoolStats> pools;
    tg::tidegate_torch_pool_stats(device, {&pools, append<decltype(pools)>});
    for (const auto& [pool, reserved_bytes] : pools) {
      stats.reserved_bytes_by_private_pools[{pool.first, pool.second}] = to_stats(reserved_bytes);
    }
#endif
    return stats;
  }
#endif
};

} // namespace
