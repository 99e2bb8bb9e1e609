// The common algorithm on the CPU. Each of these gives the kernel for a type of q, compiled for the
// widest instruction set that the processor has.
#pragma once

#include "plan/kernel.hpp"

namespace tw::kokkos {

const Kernel* cpu_forward_kernel(DType type);
const Kernel* cpu_decode_kernel(DType type);
const Kernel* cpu_backward_kernel(DType type);

}  // namespace tw::kokkos
