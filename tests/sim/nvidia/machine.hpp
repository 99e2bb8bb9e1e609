// The state of a running grid, and the two ways in which a lane waits: converge and wait_until.
// The instructions are implemented on top of these.
#pragma once

#include <array>
#include <bit>
#include <deque>
#include <string>
#include <vector>

#include "sim/nvidia/banks.hpp"
#include "sim/nvidia/barriers.hpp"
#include "sim/nvidia/copies.hpp"
#include "sim/nvidia/shared_memory.hpp"
#include "sim/nvidia/tensor_cores.hpp"

namespace sim::nvidia {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr std::uint32_t kAllLanes = ~0U;

struct Block;

// The condition that a blocked lane waits for: least <= (*word & mask) <= most.
struct Wait {
  const unsigned* word = nullptr;
  unsigned mask = 0;
  unsigned least = 0;
  unsigned most = 0;
  std::string (*describe)(const Block& block, const Wait& wait) = nullptr;
  unsigned subject = 0;  // For `describe`.

  [[nodiscard]] bool is_over() const { return (*word & mask) - least <= most - least; }
};

struct Lane {
  const void* frame = nullptr;  // The stack frame in which it is suspended, for reports.
  Wait wait;
  Index thread;

  std::vector<ChunkCopy> copies;
  std::vector<BulkStore> stores;
  int copy_groups = 0;
  int store_groups = 0;
  int barriers_met = 0;
};

// Four 8x8 matrices of 16-bit elements, row by row. Lane l has pair l of each.
struct Matrices {
  std::uint32_t pairs[4][kLanes];

  // The row whose address this lane supplies to ldmatrix or stmatrix.
  std::uint32_t* row(unsigned lane) { return &pairs[lane / 8][lane % 8 * 4]; }

  [[nodiscard]] std::uint32_t transposed_pair(int matrix, unsigned lane) const {
    const std::uint32_t* upper = &pairs[matrix][lane % 4 * 8 + lane / 8];
    const unsigned shift = lane / 4 % 2 * 16;
    return (upper[0] >> shift & 0xFFFF) | upper[4] >> shift << 16;
  }
};

// The operands and results of a warp-wide instruction. They are separate because the first lane may
// write its next operands before the last lane has read its results.
struct Exchange {
  std::array<std::uint64_t, kLanes> words_in;
  std::array<std::uint64_t, kLanes> words_out;
  Matrices matrices_in;
  Matrices matrices_out;
};

struct Warp {
  Warp(Block& owner, int warp_index, int fiber)
      : block(owner), index(static_cast<Agent>(warp_index)), first_fiber(fiber) {
    tick();
  }

  [[nodiscard]] std::uint32_t bit() const { return 1U << index; }
  [[nodiscard]] Time now() const { return clock.seen[index]; }
  // Advances the warp's own time, so that later accesses are not ordered by an earlier release.
  void tick() { ++clock.seen[index]; }

  Block& block;
  const Agent index;
  const int first_fiber;

  // A bit for each lane. A live lane is running, or in one of the other three.
  std::uint32_t live = 0;
  std::uint32_t ready = 0;
  std::uint32_t blocked = 0;
  std::uint32_t converged = 0;
  const char* instruction = nullptr;  // The one that the converged lanes wait at.
  int uniform_operand = 0;
  bool needs_leader = false;

  int registers = 0;  // From setmaxnreg, or 0 if the warp has not executed one.
  Clock clock;
  LaneAccesses accesses;
  Exchange exchange{};
  TensorCore core{};
  std::array<Lane, kLanes> lanes;
};

struct Grid {
  bool waited_for_previous = false;
  std::vector<BulkStore> stores;  // Those that were still in flight when their thread ended.
};

struct Block {
  Grid& grid;
  std::int64_t index;
  SharedMemory shared;
  Index position;
  std::deque<Warp> warps;
  int live_warps = 0;
  std::array<NamedBarrier, 16> named_barriers;
  std::deque<MBarrier> mbarriers;
  std::vector<BulkLoad> loads;
  std::vector<ArrivingCopies> arriving;
};

struct Running {
  Warp* warp;
  Lane* lane;
};

inline constinit Running running{};

inline Lane& this_lane() { return *running.lane; }
inline Warp& this_warp() { return *running.warp; }
inline Block& this_block() { return running.warp->block; }

// Waits for all the warp's live lanes to come to this instruction, with this operand. Returns true
// in the one that goes on first, which must carry out the instruction for all.
bool converge(const char* instruction, int uniform_operand = 0);

// Like converge, for an instruction that needs all 32 lanes to be live.
inline bool converge_all(const char* instruction, int uniform_operand = 0) {
  if (!converge(instruction, uniform_operand)) return false;
  if (this_warp().live != kAllLanes) violate(instruction, " needs all the lanes of a warp");
  return true;
}

void wait_until(const Wait& wait);

}  // namespace sim::nvidia
