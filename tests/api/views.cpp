// The View interface, in a program that owns Kokkos. Kokkos starts only once, so this is one test.

#include <cmath>
#include <tilewise/kokkos.hpp>

#include "api/call.hpp"
#include "catch.hpp"

namespace {

using Space = Kokkos::DefaultHostExecutionSpace;

// A device that is neither CUDA nor HIP, such as SYCL, must not pass for the host.
struct OtherDevice {
  using memory_space = OtherDevice;
  using execution_space = OtherDevice;
  using scratch_memory_space = void;
};
static_assert(!tilewise::detail::kHasHostMemory<OtherDevice>);
static_assert(tilewise::detail::kHasHostMemory<Space>);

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
  options.lse = lse;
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

  using View = Kokkos::View<T****, Layout, Space>;
  const View d_out("d_out", 2, kLength, 4, 8);
  const View d_q("d_q", 2, kLength, 4, 8);
  const View d_k("d_k", 2, kLength, 2, 8);
  const View d_v("d_v", 2, kLength, 2, 8);
  for (const View& gradient : {d_q, d_k, d_v}) Kokkos::deep_copy(gradient, 7);
  for (int i = 0; i < kLength; ++i) {
    d_out(1, i, 3, 5) = 1;
    k(1, i, 1, 2) = static_cast<T>(i);
  }
  const tilewise::Gradients gradients{d_out, d_q, d_k, d_v};
  tilewise::attention_backward(Space(), q, k, v, out, gradients, options);

  // Key i has weight 1 / (row + 1) from row i on. dQ is the scaled covariance of k and v.
  const auto near = [](double x, double y) { return std::abs(x - y) <= 1e-4 * (1 + y); };
  double weights = 0;
  for (int i = kLength - 1; i >= 0; --i) {
    weights += 1.0 / (i + 1);
    wrong += !near(d_v(1, i, 1, 5), weights) || d_v(1, i, 0, 5) != 0 || d_k(1, i, 1, 2) != 0;
    wrong += !near(d_q(1, i, 3, 2), i * (i + 2) / 12.0 / std::sqrt(8)) || d_q(0, i, 3, 2) != 0;
  }
  CHECK(wrong == 0);
  options.lse = {};
  CHECK_THROWS_AS(tilewise::attention_backward(Space(), q, k, v, out, gradients, options),
                  tilewise::Error);
}

// Two tokens go to the end of page 2 and the start of page 0.
void check_paged_views() {
  const Kokkos::View<float****, Kokkos::LayoutLeft, Space> tokens("tokens", 1, 2, 1, 8);
  const Kokkos::View<float****, Space> k_pages("k_pages", 3, 4, 1, 8);
  const Kokkos::View<float****, Space> v_pages("v_pages", 3, 4, 1, 8);
  const Kokkos::View<float****, Space> out("out", 1, 2, 1, 8);
  const Kokkos::View<int**, Space> table("table", 1, 2);
  const Kokkos::View<int*, Space> lengths("lengths", 1);
  table(0, 0) = 2;
  lengths(0) = 5;
  tokens(0, 0, 0, 6) = 30;
  tokens(0, 1, 0, 6) = 20;

  tilewise::AppendOptions append;
  append.page_table = tilewise::tensor(Space(), table);
  tilewise::cache_append(Space(), tokens, tokens, k_pages, v_pages, lengths, append);
  CHECK(k_pages(2, 3, 0, 6) == 30);
  CHECK(v_pages(0, 0, 0, 6) == 20);

  tilewise::Options options;
  options.scale = 0;
  options.page_table = append.page_table;
  options.kv_lengths = lengths;
  tilewise::attention(Space(), tokens, k_pages, v_pages, out, options);
  CHECK(std::abs(out(0, 1, 0, 6) - 10) < 1e-5);
}

// Two documents of 70 and 30 tokens, in which every key has the same score.
void check_masked_views() {
  const Kokkos::View<float****, Space> zeros("zeros", 1, 100, 1, 8);
  const Kokkos::View<float****, Space> v("v", 1, 100, 1, 8);
  const Kokkos::View<float****, Space> out("out", 1, 100, 1, 8);
  const Kokkos::View<int**, Space> documents("documents", 1, 100);
  const Kokkos::View<int***, Space> buffer("buffer", 1, 1, tilewise::BlockMask::size(100, 100));
  const Kokkos::View<bool*, Space> kept("kept", 100);
  for (int j = 0; j < 100; ++j) {
    v(0, j, 0, 0) = static_cast<float>(j);
    documents(0, j) = j < 70 ? 0 : 1;
    kept(j) = j < 80;
  }
  const tilewise::BlockMask mask{buffer, 100, 100};
  tilewise::build_block_mask(Space(), mask, {.q_segments = documents, .kv_segments = documents});
  tilewise::Options options;
  mask.add_to(options);
  options.mask = kept;
  tilewise::attention(Space(), zeros, zeros, v, out, options);
  CHECK(std::abs(out(0, 69, 0, 0) - 34.5) < 1e-4);
  CHECK(std::abs(out(0, 70, 0, 0) - 74.5) < 1e-4);
}

}  // namespace

TEST_CASE("Views of any layout, while the program's Kokkos runs and after it has finished") {
  Kokkos::initialize();
  check_views<float, Kokkos::LayoutRight>();
  check_views<double, Kokkos::LayoutLeft>();
  check_paged_views();
  check_masked_views();
  CHECK(Kokkos::is_initialized());
  Kokkos::finalize();

  Call call;
  CHECK(call.run() == TW_OK);
  CHECK(call.out_is_right());
}
