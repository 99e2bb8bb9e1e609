// The View interface, in a program that owns Kokkos. Kokkos starts only once, so this is one test.

#include <cmath>
#include <tilewise/kokkos.hpp>

#include "api/call.hpp"
#include "catch.hpp"

namespace {

using Space = Kokkos::DefaultHostExecutionSpace;

template <class T, class Layout>
void check_views() {
  constexpr int kLength = 300;
  const Kokkos::View<T****, Layout, Space> q("q", 2, kLength, 4, 8);
  const Kokkos::View<T****, Layout, Space> kv("kv", 2, kLength, 2, 16);
  const Kokkos::View<T****, Layout, Space> out("out", 2, kLength, 4, 8);
  const Kokkos::View<T***, Layout, Space> lse("lse", 2, 4, kLength);
  const auto k = Kokkos::subview(kv, Kokkos::ALL, Kokkos::ALL, Kokkos::ALL, std::pair{0, 8});
  const auto v = Kokkos::subview(kv, Kokkos::ALL, Kokkos::ALL, Kokkos::ALL, std::pair{8, 16});
  for (int j = 0; j < kLength; ++j) v(1, j, 1, 5) = static_cast<T>(j);

  tilewise::Options options;
  options.causal = true;
  options.lse = tilewise::tensor(Space(), lse);
  tilewise::attention(Space(), typename decltype(q)::const_type(q), k, v, out, options);

  // q is 0, so row i averages values 0 to i.
  int wrong = 0;
  for (int i = 0; i < kLength; ++i) {
    wrong +=
        std::abs(out(1, i, 3, 5) - i / 2.0) > 1e-4 || out(1, i, 1, 5) != 0 || out(0, i, 3, 5) != 0;
    wrong += std::abs(lse(1, 2, i) - std::log(i + 1)) > 1e-5;
  }
  CHECK(wrong == 0);
  CHECK_THROWS_AS(tilewise::attention(Space(), q, kv, v, out), tilewise::Error);
}

}  // namespace

TEST_CASE("Views of any layout, while the program's Kokkos runs and after it has finished") {
  Kokkos::initialize();
  check_views<float, Kokkos::LayoutRight>();
  check_views<double, Kokkos::LayoutLeft>();
  CHECK(Kokkos::is_initialized());
  Kokkos::finalize();

  Call call;
  CHECK(call.run() == TW_OK);
  CHECK(call.out_is_right());
}
