// This compiles only if what the adapter declares for itself agrees with PyTorch's headers.

#include "../tidegate/adapter/changes.h"

#include <ATen/cuda/CUDAContextLight.h>

// A binding needs all of the members, and has them in their order.
void compare(at::cuda::WorkspaceMapWithMutex& pytorchs) {
  auto& [first, second] = pytorchs;
  static_assert(std::is_same_v<decltype(first), decltype(WorkspaceMap::map)>);
  static_assert(std::is_same_v<decltype(second), decltype(WorkspaceMap::mutex)>);
}
