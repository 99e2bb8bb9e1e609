// Executes a matrix instruction on the registers of a whole wave.
#pragma once

#include <span>

#include "core/numbers.hpp"
#include "sim/amd/chip.hpp"

namespace sim::amd {

// One lane's part in c += a b.
struct MatrixRegisters {
  const void* a;
  const void* b;
  float* c;
};

// Throws Violation.
void execute_matrix(Family family, tw::DType type, std::span<const MatrixRegisters> lanes);

}  // namespace sim::amd
