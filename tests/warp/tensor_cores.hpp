// A warp's matrix operands. A vector holds one column of its 16 rows.
#pragma once

#include <array>
#include <list>
#include <vector>

#include "warp/clock.hpp"
#include "warp/instructions.hpp"

namespace warp {

inline constexpr int kRows = 16;
inline constexpr int kDepth = 16;        // Of the sum in one instruction.
inline constexpr int kNarrowDepth = 32;  // In fp8.
inline constexpr int kMostColumns = 256;

struct alignas(64) Column {
  float rows[kRows];
};

// Registers, gathered from the lanes. Each holds two neighbours along the sum, or four in fp8.
struct alignas(64) OperandA {
  std::uint32_t pairs[kDepth / 2][kRows];
};

struct Mma {
  OperandA a;
  std::uint32_t b[8][kDepth / 2];
  Column c[8];
  Column d[8];
};

// Registers that wgmma holds. The kernel sees NaN in them until it has waited.
struct HeldAccumulator {
  std::array<float*, kLanes> registers;
  int columns;
  int products;  // Still to be added.
  Column sums[kMostColumns];
};

// A wgmma is carried out when its warp waits for it.
struct Product {
  Wgmma operands;
  bool a_in_registers;
  int group;
  HeldAccumulator* accumulator;
  OperandA a;
  Clock issued;
};

struct TensorCore {
  Mma mma;
  std::array<const Wgmma*, kLanes> operands;
  std::array<float*, kLanes> registers;
  std::list<HeldAccumulator> accumulators;  // Those with no products are spare.
  std::vector<Product> products;
  int groups = 0;
  bool fenced = false;
  std::uint64_t history = 0;  // A hash of all that it has issued.
};

}  // namespace warp
