// A Kokkos application that trains through attention, on its default execution space: a GPU if it
// has one. It learns queries that make each row fetch a given value.

#include <Kokkos_Random.hpp>
#include <iostream>
#include <string>
#include <tilewise/kokkos.hpp>

using Space = Kokkos::DefaultExecutionSpace;
using Tensor = Kokkos::View<float****, Space>;  // (B, S, H, D), in the space's preferred layout.

constexpr int kLength = 200;
constexpr int kHeadSize = 32;

Tensor zeros(const std::string& label) { return Tensor(label, 1, kLength, 1, kHeadSize); }

void train(const Space& space) {
  const Tensor q = zeros("q");
  const Tensor k = zeros("k");
  const Tensor out = zeros("out");
  const Tensor d_out = zeros("d_out");
  const Tensor d_q = zeros("d_q");
  const Tensor d_k = zeros("d_k");
  const Tensor d_v = zeros("d_v");
  const Kokkos::View<float***, Space> lse("lse", 1, 1, kLength);
  Kokkos::View<char*, Space::memory_space> workspace;
  Kokkos::fill_random(k, Kokkos::Random_XorShift64_Pool<Space>(1), -1.0F, 1.0F);

  tilewise::Options options;
  options.causal = true;
  options.lse = lse;
  const Kokkos::MDRangePolicy<Space, Kokkos::Rank<2>> elements(space, {0, 0}, {kLength, kHeadSize});

  float first_loss = 0;
  float loss = 0;
  for (int step = 0; step < 30; ++step) {
    // The keys serve as the values too. Row i should fetch value i / 2.
    tilewise::attention(space, q, k, k, out, options, workspace);
    Kokkos::parallel_reduce(
        "loss", elements,
        KOKKOS_LAMBDA(int i, int d, float& sum) {
          const float error = out(0, i, 0, d) - k(0, i / 2, 0, d);
          d_out(0, i, 0, d) = error;
          sum += error * error / 2;
        },
        loss);
    if (step == 0) first_loss = loss;

    tilewise::attention_backward(space, q, k, k, out, {d_out, d_q, d_k, d_v}, options, workspace);
    Kokkos::parallel_for(
        "descend", elements,
        KOKKOS_LAMBDA(int i, int d) { q(0, i, 0, d) -= 10 * d_q(0, i, 0, d); });
  }
  space.fence();
  std::cout << (loss < first_loss / 100 ? "The loss fell a hundredfold\n"
                                        : "The loss stayed high\n");
}

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  train(Space());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
