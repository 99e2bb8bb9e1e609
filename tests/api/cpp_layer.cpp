// What tilewise.hpp and the inline parts of tilewise.h add to the C functions.

#include <array>
#include <cmath>
#include <list>
#include <numeric>
#include <tilewise/tilewise.hpp>

#include "catch.hpp"

namespace {

// What a column-major std::mdspan<float, dextents<int, 2>> offers.
struct Span {
  using value_type = float;
  using mapping_type = void;
  using accessor_type = void;
  float* first;
  static constexpr std::size_t rank() { return 2; }
  [[nodiscard]] float* data_handle() const { return first; }
  static int extent(std::size_t axis) { return axis == 0 ? 2 : 3; }
  static int stride(std::size_t axis) { return axis == 0 ? 1 : 2; }
};

std::vector<std::int64_t> facts_of(const tw_tensor& x) {
  return {x.device.type, x.dtype, x.rank, x.shape[0], x.shape[1], x.strides[0], x.strides[1]};
}

TEST_CASE("A tensor comes from a pointer and a dtype, any range of extents, or an mdspan") {
  std::array<float, 6> elements{};
  const std::array<std::int64_t, 2> shape{2, 3};
  const std::vector<std::int64_t> dense{TW_CPU, TW_FLOAT32, 2, 2, 3, 3, 1};
  void* untyped = elements.data();
  CHECK(facts_of(tw_dense(untyped, tilewise::cpu(), TW_FLOAT32, 2, shape.data())) == dense);
  CHECK(facts_of(tilewise::Tensor(untyped, TW_FLOAT32, {2, 3})) == dense);
  CHECK(facts_of(tilewise::Output(untyped, TW_FLOAT32, shape)) == dense);
  CHECK(facts_of(tilewise::Output(elements.data(), std::list<std::size_t>{2, 3})) == dense);
  CHECK(facts_of(tilewise::Tensor(Span{elements.data()}).on(tilewise::cuda())) ==
        std::vector<std::int64_t>{TW_CUDA, TW_FLOAT32, 2, 2, 3, 1, 2});
  CHECK(tilewise::Tensor(elements.data(), {}).rank == 0);
  CHECK_THROWS_WITH(tilewise::Tensor(elements.data(), std::vector(5, 1)),
                    "a Tensor has 5 axes; expected at most 4");
}

TEST_CASE("The version macros are the library's") {
  CHECK(tw_version() == std::to_string(TW_VERSION / 10000) + '.' +
                            std::to_string(TW_VERSION_MINOR) + '.' +
                            std::to_string(TW_VERSION_PATCH));
}

TEST_CASE("A decoder works at any length, with a workspace that grows or with none") {
  const tilewise::Context context;
  tilewise::Workspace workspace;
  const std::vector<float> zeros(5000);
  std::vector<float> values(5000);
  std::iota(values.begin(), values.end(), 0.F);
  for (const std::int64_t keys : {100, 600, 5000, 300}) {
    const tilewise::Tensor q(zeros.data(), {1, 1, 1, 1});
    const tilewise::Tensor k(zeros.data(), {1, keys, 1, 1});
    const tilewise::Tensor v(values.data(), {1, keys, 1, 1});
    std::array<float, 2> means{};
    context.attention(q, k, v, {means.data(), {1, 1, 1, 1}});
    context.attention(q, k, v, {&means[1], {1, 1, 1, 1}}, {}, workspace);
    CHECK(std::abs(2 * means[0] - static_cast<float>(keys - 1)) < 0.01);
    CHECK(means[1] == means[0]);
    CHECK((workspace.size() != 0) == (keys != 100));
  }
}

}  // namespace
