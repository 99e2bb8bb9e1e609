#include "kokkos/cpu/forward.hpp"

#include "kokkos/cpu/bf16_tiles.hpp"
#include "kokkos/cpu/kernels.hpp"

namespace tw::kokkos {

const Kernel* cpu_forward_kernel(DType type) {
  return with_tile_types(type, []<class Element, class Shape>(Element, Shape) {
    return &kCpuForward<Element, Shape>;
  });
}

}  // namespace tw::kokkos
