// PyTorch's settings for its allocator.

#pragma once

#include "changes.h"
#include "values.h"

#include <c10/util/ScopeExit.h>

#include <unordered_set>

namespace {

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
  settings.graph_calls = &graph_calls;
  settings.reuses_in_capture = CUDAAllocatorConfig::graph_capture_record_stream_reuse();
  settings.memory_fraction = CUDAAllocatorConfig::per_process_memory_fraction();
  settings.rejects = rejects_over_budget();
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
    } else if (key.rfind("expandable_segments_reserve", 0) == 0 && is_new(key)) {
      TORCH_WARN("tidegate reserves addresses for a device and not for each stream, so ", key, " has no effect");
    } else if (key == "expandable_segments" && words[i + 2] == "False" && is_new(key)) {
      TORCH_WARN("tidegate's memory is always expandable, despite expandable_segments:False; see tidegate.ipc_pool()");
    }
  }
}

} // namespace
