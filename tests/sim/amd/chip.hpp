// The chip that the model simulates, and the faults that can be planted in it.
#pragma once

#include <string_view>

#include "hip/registers.hpp"
#include "sim/common/faults.hpp"

namespace sim::amd {

using tw::hip::Family;

struct Chip {
  const char* name;
  Family family;
  int lanes;
  bool flushes_subnormals;  // In the operands of matrix instructions.
};

// From TILEWISE_MODEL_CHIP.
const Chip& chip();

// What TILEWISE_MODEL_FAULT has broken in the model. The tests must notice each such fault.
struct Fault {
  bool layout = false;  // "layout": two registers of the accumulator swap rows.
  // "forward.barrier2" and the like: the second barrier that a kernel meets in forward.cuh does
  // nothing.
  std::string_view file;
  int barrier = 0;
};

const Fault& planted();

}  // namespace sim::amd
