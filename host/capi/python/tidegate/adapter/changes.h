// What differs between versions of PyTorch, apart from the methods in later.h.

#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <torch/headeronly/version.h>

#include <map>
#include <shared_mutex>

inline bool rejects_over_budget() {
#if TORCH_VERSION_MINOR >= 12
  return c10::cuda::CUDACachingAllocator::CUDAAllocatorConfig::throw_on_cudamalloc_oom();
#else
  return false;
#endif
}

#if TORCH_VERSION_MINOR >= 13
using Workspace = std::pair<at::DataPtr, size_t>;
inline void* memory_of(const Workspace& workspace) { return workspace.first.get(); }
#else
using Workspace = at::DataPtr;
inline void* memory_of(const Workspace& workspace) { return workspace.get(); }
#endif

// From ATen/cuda/CUDAContextLight.h, which needs the headers of every CUDA library. A mismatch would link and corrupt
// memory, so adapter_tests/declarations.cpp compares the two.
namespace at::cuda {
struct WorkspaceMapWithMutex;
C10_IMPORT WorkspaceMapWithMutex& cublas_handle_stream_to_workspace();
C10_IMPORT WorkspaceMapWithMutex& cublaslt_handle_stream_to_workspace();
} // namespace at::cuda

struct WorkspaceMap {
  std::map<std::tuple<void*, void*>, Workspace> map;
  std::shared_mutex mutex;
};
