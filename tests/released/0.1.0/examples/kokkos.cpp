// A Kokkos application that passes Views, on its default execution space: a GPU if it has one.

#include <iostream>
#include <tilewise/kokkos.hpp>

using Space = Kokkos::DefaultExecutionSpace;
using Tensor = Kokkos::View<float****, Space>;  // (B, S, H, D), in the space's preferred layout.

void run(const Space& space) {
  constexpr int kLength = 1000;
  const Tensor zeros("zeros", 2, kLength, 4, 64);
  const Tensor v("v", 2, kLength, 4, 64);
  const Tensor out("out", 2, kLength, 4, 64);
  Kokkos::parallel_for(
      "fill", Kokkos::RangePolicy<Space>(space, 0, kLength),
      KOKKOS_LAMBDA(int row) { v(1, row, 3, 0) = static_cast<float>(2 * row + 2); });

  // With equal scores, row i averages the first i + 1 values.
  tilewise::Options options;
  options.causal = true;
  tilewise::attention(space, zeros, zeros, v, out, options);

  space.fence();
  const auto host = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), out);
  for (int row = 0; row < 4; ++row)
    std::cout << host(1, row, 3, 0) << (row < 3 ? ' ' : '\n');  // 2 3 4 5
}

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  run(Space());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
