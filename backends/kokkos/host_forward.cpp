#include "kokkos/host_forward.hpp"

#include "kokkos/host_kernels.hpp"
#include "kokkos/pair_tiles.hpp"

namespace tw::kokkos {

Plan plan_forward_on_host(const Problem& problem) {
  return with_tile_types(problem.type,
                         [](auto, auto shape) { return Plan{.name = shape.kForwardName}; });
}

void run_forward_on_host(const Problem& problem, int threads) {
  with_tile_types(problem.type, [&]<class Element, class Shape>(Element, Shape) {
    run_forward_tasks<Element, Shape>(problem, threads);
  });
}

}  // namespace tw::kokkos
