// A private pool's own allocator, and its checkpoints.

#pragma once

#include "values.h"

#include <c10/cuda/CUDAGuard.h>

namespace {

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

} // namespace
