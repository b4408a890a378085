// Keeping cuBLAS's workspaces with the groups that they lie in.

#pragma once

#include "changes.h"
#include "values.h"

namespace {

// PyTorch allocates a workspace for cuBLAS at a stream's first product, and uses it for all the later ones. (From 2.15, most
// products have their own instead.) One that lies in a group is put aside while the thread is outside that group, or other
// models would use it while it sleeps. It is not freed, since the group's graphs have its address.
class Workspaces {
 public:
  explicit Workspaces(at::cuda::WorkspaceMapWithMutex& in_use) : in_use_(reinterpret_cast<WorkspaceMap&>(in_use)) {}

  void switch_group(uint32_t from, uint32_t to) {
    const std::lock_guard lock(in_use_.mutex);
    for (auto next = in_use_.map.begin(); from != 0 && next != in_use_.map.end();) {
      const auto workspace = next++;
      if (tg::tidegate_torch_group_of(memory_of(workspace->second)) == from) {
        put_aside_[from].insert(in_use_.map.extract(workspace));
      }
    }
    in_use_.map.merge(put_aside_[to]);
  }

 private:
  WorkspaceMap& in_use_;
  std::map<uint32_t, std::multimap<std::tuple<void*, void*>, Workspace>> put_aside_;
};

} // namespace
