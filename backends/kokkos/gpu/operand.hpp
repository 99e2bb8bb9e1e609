// What the GEMMs of both kinds of GPU core share.
#pragma once

#include "core/math.hpp"
#include "kokkos/algorithm/block.hpp"

namespace tw::kokkos {

// A GPU has its own exponential, within two ulps.
template <class Real>
struct GpuMath : ExactMath<Real> {
  TW_INLINE static Real exp2(Real x) { return std::exp2(x); }
};

// A whole tile of a tensor's rows, from `first` on. Those that are not live read as zeros.
struct Operand {
  const View& tensor;
  Block block;
  int first;
  bool is_float8 = false;  // Otherwise it has the kernel's type.
};

}  // namespace tw::kokkos
