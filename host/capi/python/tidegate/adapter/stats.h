// A device's figures.

#pragma once

#include "values.h"

namespace {

int checked(DeviceIndex device) {
  TORCH_CHECK(0 <= device && device < c10::cuda::device_count(), "Invalid device argument ", int{device});
  return device;
}

tg::MemoryInfo memory_info(int device) {
  tg::MemoryInfo info;
  check(tg::tidegate_torch_memory_info(device, &info));
  return info;
}

tg::Stats stats_of(int device) {
  tg::Stats stats;
  check(tg::tidegate_torch_stats(device, &stats));
  return stats;
}

c10::CachingAllocator::StatArray to_stats(const tg::BySize& stats) {
  const auto one = [](tg::Stat it) { return c10::CachingAllocator::Stat{it.current, it.peak, it.added, it.removed}; };
  return {one(stats.all), one(stats.small), one(stats.large)};
}

DeviceStats to_stats(const tg::Stats& ours) {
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

} // namespace
