// The contexts that calls come from, and the entries of a history or a snapshot.

#pragma once

#include "values.h"

#include <c10/util/ScopeExit.h>

namespace {

using c10::CachingDeviceAllocator::AnnotationEntry;

// Where a call came from. The library keeps it with whatever the call causes.
struct Context {
  std::shared_ptr<c10::GatheredContext> stack;
  bool is_for_events = false;
  std::string compile_context = "N/A", user_metadata;
};

std::atomic<bool> is_recording{false};
std::atomic<RecordContext> stacks_for{RecordContext::NEVER};
std::atomic<CreateContextFn> gather_stack{nullptr};
thread_local std::vector<std::string> compile_contexts;
thread_local std::string user_metadata;

// Tensors are still freed while statics are being destroyed, so this never is.
auto& trackers = *new Callbacks<AllocatorTraceTracker>;

// It may take Python's lock, so it comes before any call into the library.
tg::Object gather_context(RecordContext level) {
  if (!is_recording) {
    return {};
  }
  const auto gather = gather_stack.load();
  return give(Context{
      gather && stacks_for >= level ? gather() : nullptr,
      stacks_for >= RecordContext::ALLOC,
      compile_contexts.empty() ? "N/A" : compile_contexts.back(),
      user_metadata});
}

// The context of a sleep, a wake or an annotation. Its events have `label` in place of the user's metadata.
tg::Object labelled_context(std::string label) noexcept {
  const auto outer = std::exchange(user_metadata, std::move(label));
  const auto restore = c10::make_scope_exit([&] { user_metadata = outer; });
  return or_default([] { return gather_context(RecordContext::ALLOC); });
}

static_assert(static_cast<int>(tg::Action::OutOfMemory) == TraceEntry::OOM);

TraceEntry to_entry(const tg::Event& event, const void* gathered) {
  const Context context = gathered ? as<Context>(gathered) : Context{};
  return {
      static_cast<TraceEntry::Action>(event.action), gpu(event.device).index(), reinterpret_cast<size_t>(event.address),
      event.bytes, event.stream, {event.pool.first, event.pool.second}, c10::getApproximateTime(),
      context.is_for_events ? context.stack : nullptr, context.compile_context, context.user_metadata};
}

void add_segment(void* target, const tg::Segment* segment) noexcept {
  auto& info = static_cast<SnapshotInfo*>(target)->segments.emplace_back();
  info.device = gpu(segment->device).index();
  info.address = reinterpret_cast<size_t>(segment->address);
  info.total_size = segment->bytes;
  info.stream = segment->stream;
  info.is_large = segment->is_large;
  info.is_expandable = segment->custom < 0;
  info.registration_counter = segment->custom;
  info.owner_private_pool_id = {segment->pool.first, segment->pool.second};
}

void add_part(void* target, const tg::Part* part, const void* context) noexcept {
  auto& segment = static_cast<SnapshotInfo*>(target)->segments.back();
  const auto stack = context ? as<Context>(context).stack : nullptr;
  segment.blocks.push_back({part->bytes, part->requested, 0, part->is_allocated, part->is_active, stack});
  segment.requested_size += part->requested;
  segment.allocated_size += part->is_allocated ? part->bytes : 0;
  segment.active_size += part->is_active ? part->bytes : 0;
}

void add_event(void* target, const tg::Event* event, const void* context) noexcept {
  auto& trace = static_cast<SnapshotInfo*>(target)->device_traces.at(event->device);
  trace.emplace_back(to_entry(*event, context)).time_.t_ = event->time;
}

void add_annotation(void* target, const void* annotation) noexcept {
  static_cast<SnapshotInfo*>(target)->external_annotations.push_back(as<AnnotationEntry>(annotation));
}

} // namespace
