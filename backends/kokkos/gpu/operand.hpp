// What the GEMMs of both kinds of GPU core share.
#pragma once

#include "core/math.hpp"
#include "kokkos/algorithm/block.hpp"

namespace tw::kokkos {

// A GPU has its own exponential, within two ulps.
template <class Real>
struct GpuMath : ExactMath<Real> {
  TW_INLINE static Real exp2(Real x) { return std::exp2(x); }

#ifdef __HIP_DEVICE_COMPILE__
  // There a volatile variable would live in memory, behind a flat address.
  TW_INLINE static Real rounded_product(Real a, Real b) {
    Real product = a * b;
    asm volatile("" : "+v"(product));
    return product;
  }
#endif
};

// A whole tile of a tensor's rows, from `first` on. Those that are not live read as zeros.
struct Operand {
  const View& tensor;
  Block block;
  int first;
  bool is_float8 = false;  // Otherwise it has the kernel's type.
};

}  // namespace tw::kokkos
