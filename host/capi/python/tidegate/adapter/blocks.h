// Allocating and freeing, and telling PyTorch's tools and observers of it.

#pragma once

#include "history.h"
#include "stats.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/env.h>

#include <unordered_set>

namespace {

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

// Tensors are still freed while statics are being destroyed, so these never are.
auto& uncached = *new Uncached;
auto& observers = *new Callbacks<OutOfMemoryObserver>;
auto& rejection_observers = *new Callbacks<OutOfMemoryObserver>;

std::atomic<bool> is_caching{true};

void reclaim() noexcept {
  for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    or_default([&] { return c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute(); });
  }
}

// Batch-size finders look for the first words.
[[noreturn]] void throw_out_of_memory(size_t bytes, int device) {
  const std::string cause = tg::tidegate_last_error();
  const auto info = memory_info(device);
  const auto stats = stats_of(device);
  c10::reportOutOfMemoryToProfiler(
      static_cast<int64_t>(bytes), stats.allocated.bytes.all.current, stats.reserved.bytes.all.current, gpu(device));
  if (tg::tidegate_torch_was_rejected(device, bytes)) {
    for (const auto& observe : rejection_observers.copy()) {
      or_default([&] { observe(device, bytes, stats.reserved.bytes.all.current, info.total); });
    }
  } else {
    for (const auto& observe : observers.copy()) {
      observe(device, bytes, info.budget, info.free);
    }
  }
  TORCH_CHECK_WITH(
      OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", c10::CachingAllocator::format_size(bytes), ". ",
      cause);
}

void check_allocation(Status status, size_t bytes, int device) {
  if (status == Status::OutOfMemory) {
    throw_out_of_memory(bytes, device);
  }
  check(status);
}

// `start` is null, unless the block must be there.
void* allocate_on(size_t bytes, tg::TorchStream stream, void* start = nullptr) {
  if (bytes == 0) {
    return nullptr;
  }
  static const bool never_caches = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  if (never_caches || !is_caching) {
    TORCH_CHECK(!start, "tidegate: cannot allocate at an exact address while caching is off");
    void* block = uncached.allocate(bytes);
    trace_allocation(block);
    return block;
  }
  tg::Usage usage;
  const auto context = gather_context(RecordContext::STATE);
  const auto status = start ? tg::tidegate_torch_allocate_at(start, bytes, stream, context, reclaim, &usage)
                            : tg::tidegate_torch_allocate(bytes, stream, context, reclaim, &usage);
  check_allocation(status, bytes, stream.device);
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

} // namespace
