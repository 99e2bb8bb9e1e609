#include "kokkos/host_backward.hpp"

#include "kokkos/host_kernels.hpp"
#include "kokkos/pair_tiles.hpp"

namespace tw::kokkos {

Plan plan_backward_on_host(const Problem& problem) {
  return with_tile_types(problem.type, [&]<class Element, class Shape>(Element, Shape) {
    return Plan{.name = Shape::kBackwardName,
                .workspace_bytes = GradientWorkspace<RealOf<Element>>(problem).bytes()};
  });
}

void run_backward_on_host(const Problem& problem, int threads, void* workspace) {
  with_tile_types(problem.type, [&]<class Element, class Shape>(Element, Shape) {
    run_backward_tasks<Element, Shape>(problem, threads, workspace);
  });
}

}  // namespace tw::kokkos
