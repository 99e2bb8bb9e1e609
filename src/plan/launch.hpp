// A plan is a list of launches. This is what one launch is, and what it is given when it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/scheduler.hpp"
#include "core/split_kv.hpp"
#include "plan/device.hpp"

namespace tw {

class Interruption;
struct Kernel;
struct Launch;

// What the caller lends to a call.
struct LaunchContext {
  const Platform& platform;
  const Device& device;
  void* stream = nullptr;
  void* workspace = nullptr;             // A Stage is given the start of its launch's slice.
  Interruption* interruption = nullptr;  // On the CPU, if the caller can cancel the call.
};

// One function on the device. A Kernel is a list of them: its main loop, and whatever must run
// before and after that, such as the combine of split-KV.
struct Stage {
  const char* name = nullptr;  // Null for the main loop, which goes by its Kernel's name.

  // The size of its grid, where that is not the planner's Launch::blocks. 0 drops the launch.
  std::int64_t (*blocks)(const Problem& problem, const Launch& launch) = nullptr;
  // On a GPU this only enqueues.
  void (*enqueue)(const Problem& problem, const Launch& launch, const LaunchContext& context);
  // Loads its code on the current device, which its first launch would otherwise do.
  void (*load)() = nullptr;
};

// Which sequences a launch takes, by their number of queries. Both ends are included.
struct QueryCounts {
  int least = 0;
  int most = kMaxLength;
};

struct WorkspaceSlice {
  std::size_t offset = 0;  // A multiple of 16.
  std::size_t bytes = 0;
};

// The stages of one kernel have the same sequences, tiling and slice, and talk through that slice.
struct Launch {
  const char* name = "";
  const Kernel* kernel = nullptr;  // Null for a launch that is no part of a kernel.
  const Stage* stage = nullptr;
  std::int64_t blocks = 0;  // On a CPU: tasks, which may be cut finer to suit the threads.
  int workers = 0;          // The blocks of the kernel's main loop that the device runs at once.
  QueryCounts sequences;
  DecodeTiling decode;
  QuerySplits query_splits;
  WorkspaceSlice workspace;

  [[nodiscard]] bool decodes() const { return decode.tokens != 0; }
};

struct Plan {
  const char* name = "";         // Of the kernel that takes the longest sequences.
  std::vector<Launch> launches;  // In the order of the stream. A call with no work has none.
  std::size_t workspace_bytes = 0;
  CellMap mask_summary;  // See mask_summary.hpp.
};

inline void enqueue_launches(const Plan& plan, const Problem& given, const LaunchContext& context) {
  Problem problem = given;
  if (plan.mask_summary) {
    problem.cells = plan.mask_summary;
    problem.cells.place_at(context.workspace);
  }
  for (const Launch& launch : plan.launches) {
    LaunchContext sliced = context;
    sliced.workspace = static_cast<std::byte*>(context.workspace) + launch.workspace.offset;
    launch.stage->enqueue(problem, launch, sliced);
  }
}

// The tile schedulers of a launch that does not decode.
template <class Index = unsigned>
QueryScheduler<Index> query_scheduler(const Problem& problem, const Launch& launch, int tile_rows) {
  return {problem, tile_rows, launch.workers, launch.sequences.least};
}

template <class Index = unsigned>
KeyScheduler<Index> key_scheduler(const Problem& problem, const Launch& launch, int tile_keys) {
  return {problem, tile_keys, launch.workers, launch.query_splits.count()};
}

}  // namespace tw
