// PyTorch's allocator interface is a C++ class. The adapter is its subclass, and only translates: every decision is made
// in Rust, behind adapter.h. `_adapter.py` compiles it against the PyTorch that is installed.
//
// This file has what the Python package calls. The rest is in adapter/, and is all part of this one translation unit, since
// PyTorch's headers take seconds to read. Only changes.h and later.h depend on PyTorch's version.

#include "adapter/later.h"
#include "adapter/workspaces.h"

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

// Whether the library that has been loaded is the one that this was written for.
extern "C" [[gnu::visibility("default")]] bool tidegate_adapter_matches() {
  return tg::tidegate_torch_version() == tg::VERSION;
}

// False if PyTorch has begun to use another allocator.
extern "C" [[gnu::visibility("default")]] bool tidegate_adapter_install() {
  static auto& allocator = *new LaterAllocator;
  try {
    torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({&allocator, [](auto*) {}});
  } catch (const c10::Error&) {
    return false;
  }
  // `torch.accelerator` looks here. From 2.13, PyTorch's own allocator has this priority.
  c10::SetAllocator(c10::kCUDA, &allocator, /*priority=*/1);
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
