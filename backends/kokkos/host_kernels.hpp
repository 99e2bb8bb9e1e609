// The common algorithm compiled for each CPU instruction set, and the choice among them.
#pragma once

#include <cstddef>

#include "core/schedule.hpp"

namespace tw::kokkos {

struct HostKernel {
  const char* name;
  int block_rows;  // A query tile is a multiple of this,
  int most_rows;   // up to this.
  std::size_t (*scratch_bytes)(const Problem& problem, int tile_rows);
  void (*attend)(const Problem& problem, QueryTile tile, int tile_rows, void* scratch);
};

// The widest that the processor has and the environment variable TILEWISE_CPU_ISA allows.
const HostKernel& host_kernel(DType type);

}  // namespace tw::kokkos
