// What a kernel's handle points to in the model's HIP runtime.
#pragma once

#include "hip/registers.hpp"

namespace wavefront {

struct Function {
  tw::hip::Family family;              // That it was compiled for.
  void (*run)(const void* arguments);  // As one lane.
};

}  // namespace wavefront
