// Each source of a block mask gives the pairs that it describes.

#include <random>

#include "catch.hpp"
#include "conformance/target.hpp"
#include "support/block_mask.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Index;
using support::Layout;

class BuiltMask {
 public:
  explicit BuiltMask(Index shape, std::int64_t capacity = 0)
      : shape_(shape),
        buffer_(support::block_mask_buffer(shape, capacity)),
        mask_{buffer_.upload(target().device), shape[2], shape[3]} {}

  void build(tilewise::MaskSource source) {
    source.check_lengths = true;
    context().build_block_mask(mask_, source, stream());
  }

  template <class Sees>
  void expect(Sees sees) {
    Array counts(TW_INT64, {shape_[0], shape_[1], shape_[2], shape_[3]});
    const tilewise::Tensor pairs = counts.upload(target().device);
    const tw_block_mask_args args{sizeof args, mask_.buffer, shape_[2], shape_[3]};
    REQUIRE(tw_block_mask_count(context().get(), &args, 1, 1, &pairs, stream()) == TW_OK);
    counts.download();
    buffer_.download();
    std::int64_t wrong = 0;
    counts.for_each([&](const Index& i) { wrong += counts.get(i) != (sees(i) ? 1 : 0) ? 1 : 0; });
    CHECK(wrong == 0);
    CHECK(buffer_.only_elements_changed());
  }

 private:
  Index shape_;
  Array buffer_;
  tilewise::BlockMask mask_;
};

Array random_integers(const support::Shape& shape, int least, int most, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Array array(TW_INT32, shape);
  array.generate([&](const Index&) { return std::uniform_int_distribution(least, most)(random); });
  return array;
}

}  // namespace

TEST_CASE("A block mask is built from booleans of any layout", "[block mask][sample]") {
  const auto [keys, layout] =
      GENERATE(std::pair{192, Layout::kDense}, std::pair{131, Layout::kDense},
               std::pair{144, Layout::kMisaligned}, std::pair{70, Layout::kReversed});
  const Array pattern = support::random_block_pattern({2, 1, 140, keys}, 0.7, keys);
  Array booleans(TW_BOOL, {2, 1, 140, keys}, layout);
  booleans.generate([&](const Index& i) { return pattern.get(i); });
  BuiltMask mask({2, 2, 140, keys});
  mask.build({.mask = booleans.upload(target().device)});
  mask.expect([&](const Index& i) { return pattern.get(i) != 0; });
}

TEST_CASE("A block mask is built strip by strip", "[block mask]") {
  const auto sees = [](const Index& i) { return (i[2] * 3 + i[3]) % 200 < 70; };
  BuiltMask mask({1, 1, 200, 150});
  for (const auto& [first, rows] : {std::pair{0, 128}, {128, 64}, {192, 8}}) {
    Array strip(TW_BOOL, {rows, 150});
    strip.generate([&](const Index& i) { return sees({0, 0, first + i[2], i[3]}); });
    mask.build({.mask = strip.upload(target().device), .first_row = first, .row_count = rows});
  }
  mask.expect(sees);
}

TEST_CASE("A block mask is built from segment ids", "[block mask]") {
  const bool sorted = GENERATE(true, false);
  Array queries = random_integers({2, 270}, -1, 3, 1);
  Array keys = random_integers({2, 330}, -1, 3, 2);
  if (sorted) {
    queries.generate([](const Index& i) { return (i[3] + 90 * i[2]) / 140 - 1; });
    keys.generate([](const Index& i) { return i[3] / 150 - i[2]; });
  }
  BuiltMask mask({2, 1, 270, 330});
  mask.build(
      {.q_segments = queries.upload(target().device), .kv_segments = keys.upload(target().device)});
  mask.expect([&](const Index& i) {
    const double id = queries.get({0, 0, i[0], i[2]});
    return id >= 0 && id == keys.get({0, 0, i[0], i[3]});
  });
}

TEST_CASE("A block mask is built from intervals that overlap or overhang", "[block mask]") {
  Array starts = random_integers({2, 100, 3}, -50, 300, 1);
  Array ends = random_integers({100, 3}, -50, 300, 2);
  BuiltMask mask({1, 2, 100, 260});
  mask.build({.starts = starts.upload(target().device), .ends = ends.upload(target().device)});
  mask.expect([&](const Index& i) {
    const auto key = static_cast<double>(i[3]);
    bool seen = false;
    for (int n = 0; n < 3; ++n)
      seen |= starts.get({0, i[1], i[2], n}) <= key && key < ends.get({0, 0, i[2], n});
    return seen;
  });
}

TEST_CASE("A block mask is built from blocks of any size, whole or partial", "[block mask]") {
  const auto [rows, keys] = GENERATE(std::pair{128, 128}, std::pair{16, 24}, std::pair{100, 1});
  const int partial = GENERATE(0, 2);
  constexpr int kListed = 3;
  Array blocks = random_integers({(200 + rows - 1) / rows, kListed}, -1, 300 / keys + 1, rows);
  Array contents;
  if (partial != 0)
    contents = support::random_block_pattern({200, std::int64_t{partial} * keys}, 1, 3);
  BuiltMask mask({1, 1, 200, 300});
  mask.build({.mask = contents.upload(target().device),
              .blocks = blocks.upload(target().device),
              .block_rows = rows,
              .block_keys = keys});
  mask.expect([&](const Index& i) {
    bool seen = false;
    for (std::int64_t n = 0; n < kListed; ++n) {
      seen |= static_cast<std::int64_t>(blocks.get({0, 0, i[2] / rows, n})) == i[3] / keys &&
              (n >= partial || contents.get({0, 0, i[2], n * keys + i[3] % keys}) != 0);
    }
    return seen;
  });
}

TEST_CASE("Equal cells of a block mask share one pattern", "[block mask]") {
  const auto sees = [](const Index& i) { return (i[2] - i[3]) % 4 == 0; };
  Array dilated(TW_BOOL, {256, 256});
  dilated.generate(sees);
  BuiltMask mask({1, 1, 256, 256}, 1);
  mask.build({.mask = dilated.upload(target().device)});
  mask.expect(sees);
}

}  // namespace conformance
