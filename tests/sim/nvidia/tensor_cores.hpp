// The state of a warp's mma and wgmma instructions. Matrices are stored by columns of 16 rows, so
// that a column is one vector of the host.
#pragma once

#include <array>
#include <list>
#include <vector>

#include "sim/nvidia/clock.hpp"
#include "sim/nvidia/instructions.hpp"

namespace sim::nvidia {

inline constexpr int kRows = 16;
inline constexpr int kDepth = 16;  // K of one instruction.
inline constexpr int kFp8Depth = 32;
inline constexpr int kMaxColumns = 256;

struct alignas(64) Column {
  float rows[kRows];
};

// The A fragments of all the lanes. A register holds two neighbours along K, or four in fp8.
struct alignas(64) OperandA {
  std::uint32_t pairs[kDepth / 2][kRows];
};

struct Mma {
  OperandA a;
  std::uint32_t b[8][kDepth / 2];
  Column c[8];
  Column d[8];
};

// An accumulator that wgmmas in flight own. The kernel sees NaN in them until it has waited.
struct HeldAccumulator {
  std::array<float*, kLanes> registers;
  int columns;
  int pending;  // How many wgmmas have yet to add to it.
  Column values[kMaxColumns];
};

// A wgmma is carried out when its warp waits for it.
struct PendingWgmma {
  Wgmma operands;
  bool a_in_registers;
  int group;
  HeldAccumulator* accumulator;
  OperandA a;
  Clock clock;  // The warp's, when it issued this.
};

struct TensorCore {
  Mma mma;
  std::array<const Wgmma*, kLanes> operands;
  std::array<float*, kLanes> registers;
  std::list<HeldAccumulator> accumulators;  // Those with nothing pending are free for reuse.
  std::vector<PendingWgmma> pending;
  int groups = 0;
  bool fenced = false;
  std::uint64_t history = 0;  // A hash of the wgmmas issued, which a warpgroup's warps must share.
};

}  // namespace sim::nvidia
