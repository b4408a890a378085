// Calls those methods of the allocator in use that PyTorch's Python has no way to.

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

namespace allocator = c10::cuda::CUDACachingAllocator;

#pragma GCC visibility push(default)
extern "C" {

// The figures of each rejection are written to `figures`.
void probe_observe_rejections(std::array<size_t, 4>* figures) {
  allocator::attachOomRejectionObserver([figures](int64_t device, size_t bytes, size_t held, size_t total) {
    *figures = {static_cast<size_t>(device), bytes, held, total};
  });
}

#if TORCH_VERSION_MINOR >= 13
void probe_mark_capture(bool has_begun) {
  has_begun ? allocator::markCaptureBegin(0) : allocator::markCaptureEnd(0);
}
#endif

#if TORCH_VERSION_MINOR >= 16
int probe_is_in_capture() {
  return allocator::isCaptureContext(0);
}
#endif
}
