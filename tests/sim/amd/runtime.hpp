// What a kernel's handle points to in the model's HIP runtime.
#pragma once

#include "hip/registers.hpp"

namespace sim::amd {

struct Function {
  tw::hip::Family family;              // The family that it was compiled for.
  void (*run)(const void* arguments);  // Runs the kernel as one lane.
};

}  // namespace sim::amd
