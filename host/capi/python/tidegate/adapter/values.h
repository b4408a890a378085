// Statuses, streams, objects and callbacks, on their way between PyTorch and the library.

#pragma once

#include "../adapter.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include <cstdio>
#include <mutex>

namespace {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using tg::Status;

void check(Status status) {
  TORCH_CHECK(status == Status::Ok, tg::tidegate_last_error());
}

// For what destructors call. They also run in a forked child, and after the driver has gone.
void check_if_available(Status status) {
  check(status == Status::Unavailable ? Status::Ok : status);
}

tg::PoolId to_pool(MempoolId_t id) {
  return {id.first, id.second};
}

c10::Device gpu(int index) {
  return {c10::kCUDA, static_cast<DeviceIndex>(index)};
}

// The identity of one of PyTorch's own streams is zero or odd. That of another library's is its handle.
tg::TorchStream to_stream(CUDAStream stream) {
  return {stream.stream(), stream.device_index(), stream.id() == 0 || stream.id() % 2 != 0};
}

// A stream of the current device. Only the current one can be known to be PyTorch's own.
tg::TorchStream to_stream(cudaStream_t handle) {
  const auto current = to_stream(c10::cuda::getCurrentCUDAStream());
  return {handle, current.device, current.is_permanent && handle == current.handle};
}

template <class T>
tg::Object give(T value) {
  return {new T(std::move(value)), [](void* pointer) { delete static_cast<T*>(pointer); }};
}

template <class T>
const T& as(const void* pointer) {
  return *static_cast<const T*>(pointer);
}

template <class Container>
constexpr auto append = [](void* target, auto value) { static_cast<Container*>(target)->push_back(value); };

// Calls PyTorch's or a user's code from Rust, which no exception may cross.
template <class Call>
auto or_default(Call call) noexcept -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tidegate: a callback failed: %s\n", error.what());
    return decltype(call())();
  }
}

// Callbacks that are only ever added. A caller gets a copy, so that one of them may add another.
template <class Callback>
class Callbacks {
 public:
  void add(Callback callback) {
    std::lock_guard lock(mutex_);
    all_.push_back(std::move(callback));
  }

  std::vector<Callback> copy() {
    std::lock_guard lock(mutex_);
    return all_;
  }

 private:
  std::mutex mutex_;
  std::vector<Callback> all_;
};

} // namespace
