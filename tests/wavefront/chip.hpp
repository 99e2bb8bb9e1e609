// The chip that the model plays, and the ways in which it can be told to go wrong.
#pragma once

#include <stdexcept>
#include <string>

#include "hip/registers.hpp"

namespace wavefront {

using tw::hip::Family;

struct Chip {
  const char* name;
  Family family;
  int lanes;
  bool flushes_subnormals;  // In the operands of matrix instructions.
};

// From TILEWISE_MODEL_CHIP.
const Chip& chip();

// Faults that the tests must notice, from TILEWISE_MODEL_FAULT.
struct Sabotage {
  bool layout = false;  // "layout": two registers of the accumulator trade rows.
  // "forward.barrier2" and so on: that barrier of that source file, as first met, is gone.
  std::string file;
  int barrier = 0;
};

const Sabotage& sabotage();

// A kernel did something whose outcome on a card is undefined.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace wavefront
