// What the model's driver keeps in a CUtensorMap.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>

#include "sim/nvidia/instructions.hpp"

namespace sim::nvidia {

struct TensorMap {
  static constexpr int kRank = 4;  // That of the instructions in backends/cuda/ptx.

  std::uint64_t mark;
  std::byte* data;
  std::array<std::int64_t, kRank> extents;
  std::array<std::uint64_t, kRank> stride_bytes;  // The first is an element's size.
  std::array<int, kRank> box;
  unsigned swizzle_bytes;  // 16 for none.

  static TensorMap of(const CUtensorMap& opaque);

  [[nodiscard]] int row_bytes() const { return box[0] * static_cast<int>(stride_bytes[0]); }
  [[nodiscard]] int rows() const { return box[1] * box[2] * box[3]; }

  // The part of a row of a box that lies inside the tensor.
  struct Run {
    std::byte* global = nullptr;
    int skipped_bytes = 0;
    int bytes = 0;
  };
  [[nodiscard]] Run run(BoxCoord coord, int row) const;
};

}  // namespace sim::nvidia
