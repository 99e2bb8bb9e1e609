// Merging partial results, on the target's device. It takes every type and layout.

#include <cmath>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {
namespace {

using support::Array;
using support::Attention;
using support::Index;
using support::Layout;
using support::Shape;

struct Pair {
  Array out, lse;

  Pair(tw_dtype type, tw_dtype lse_type, const Shape& shape, Layout layout)
      : out(type, shape, layout),
        lse(lse_type,
            shape.size() == 3 ? Shape{shape[1], shape[0]} : Shape{shape[0], shape[2], shape[1]},
            layout) {}
  Pair(Array out_array, Array lse_array) : out(std::move(out_array)), lse(std::move(lse_array)) {}

  tilewise::Result upload() { return {out.upload(target().device), lse.upload(target().device)}; }
  void download() {
    out.download();
    lse.download();
    CHECK((out.only_elements_changed() && lse.only_elements_changed()));
  }
};

std::vector<tilewise::Result> upload(std::vector<Pair>& pairs) {
  std::vector<tilewise::Result> results;
  results.reserve(pairs.size());
  for (Pair& pair : pairs) results.push_back(pair.upload());
  return results;
}

class Merging {
 public:
  // A third of the parts' rows are empty, with NaN for out. So all are in some rows.
  Merging(tw_dtype part_type, tw_dtype whole_type, const Shape& shape, int count,
          Layout layout = {})
      : whole(whole_type, part_type == TW_FLOAT64 ? TW_FLOAT64 : TW_FLOAT32, shape, layout),
        d_whole(whole),
        parts(count, Pair(part_type, whole.lse.type(), shape, layout)),
        d_parts(parts) {
    std::uint64_t seed = 0;
    d_whole.out.randomise(++seed);
    d_whole.lse.randomise(++seed);
    for (Pair& part : parts) {
      part.out.randomise(++seed);
      part.lse.randomise(++seed, 3);
      part.lse.generate(
          [&](const Index& i) { return part.lse.get(i) < -1.3 ? -HUGE_VAL : part.lse.get(i); });
      part.out.generate([&](const Index& i) {
        return std::isinf(part.lse.get({0, i[0], i[2], i[1]})) ? std::nan("") : part.out.get(i);
      });
    }
  }

  void run() {
    const std::vector<tilewise::Result> inputs = upload(parts);
    context().merge(inputs, whole.upload());
    context().merge_backward(inputs, d_whole.upload(), upload(d_parts));
    whole.download();
    for (Pair& pair : d_parts) pair.download();
  }

  void verify() {
    run();
    wrong_ = 0;
    parts[0].lse.for_each([&](const Index& entry) { check_row(entry); });
    CHECK(wrong_ == 0);
  }

  Pair whole, d_whole;
  std::vector<Pair> parts, d_parts;

 private:
  using Real = long double;

  // Within one rounding to the output's type, and a few in the sums, of terms of this magnitude.
  void expect(const Array& array, const Index& at, Real wanted, Real terms) {
    if (!array) return;
    const Real tolerance = support::epsilon_of(array.type()) * std::abs(wanted) +
                           32 * support::epsilon_of(parts[0].lse.type()) * terms +
                           (terms == 0 ? 0 : support::smallest_of(array.type()));
    wrong_ += array.get(at) != wanted &&
              !(std::isfinite(wanted) && std::abs(array.get(at) - wanted) <= tolerance);
  }

  void check_row(const Index& entry) {
    Real top = -HUGE_VALL;
    for (const Pair& part : parts) top = std::max<Real>(top, part.lse.get(entry));
    std::vector<Real> weights;
    Real total = 0;
    for (const Pair& part : parts) {
      const double lse = part.lse.get(entry);
      total += weights.emplace_back(std::isinf(lse) ? 0 : std::exp(lse - top));
    }
    for (Real& weight : weights) weight = weight == 0 ? 0 : weight / total;
    expect(whole.lse, entry, top + std::log(total), 1);

    const Real d_lse = d_whole.lse ? d_whole.lse.get(entry) : 0;
    std::vector<Real> d_lses(parts.size(), d_lse);
    std::vector<Real> d_lse_terms(parts.size(), std::abs(d_lse));
    for (Index i{entry[1], entry[3], entry[2]}; i[3] < whole.out.shape()[3]; ++i[3]) {
      const auto value = [&](std::size_t p) -> Real {
        return weights[p] == 0 ? 0 : parts[p].out.get(i);
      };
      const Real d_out = d_whole.out.get(i);
      Real out = 0;
      Real terms = 0;
      for (std::size_t p = 0; p < parts.size(); ++p) {
        out += weights[p] * value(p);
        terms += weights[p] * std::abs(value(p));
      }
      expect(whole.out, i, out, terms);
      for (std::size_t p = 0; p < parts.size(); ++p) {
        expect(d_parts[p].out, i, weights[p] * d_out, weights[p] * std::abs(d_out));
        d_lses[p] += d_out * (value(p) - out);
        d_lse_terms[p] += std::abs(d_out) * (std::abs(value(p)) + terms);
      }
    }
    for (std::size_t p = 0; p < parts.size(); ++p)
      expect(d_parts[p].lse, entry, weights[p] * d_lses[p], weights[p] * d_lse_terms[p]);
  }

  int wrong_ = 0;
};

}  // namespace

TEST_CASE("Merge is right for every pair of types, dense and packed", "[merge][sample]") {
  const auto [part_type, whole_type] =
      GENERATE(std::pair{TW_FLOAT16, TW_FLOAT16}, std::pair{TW_FLOAT16, TW_FLOAT32},
               std::pair{TW_BFLOAT16, TW_BFLOAT16}, std::pair{TW_BFLOAT16, TW_FLOAT32},
               std::pair{TW_FLOAT32, TW_FLOAT32}, std::pair{TW_FLOAT32, TW_FLOAT16},
               std::pair{TW_FLOAT32, TW_BFLOAT16}, std::pair{TW_FLOAT64, TW_FLOAT64},
               std::pair{TW_FLOAT64, TW_FLOAT32});
  for (const Shape& shape : {Shape{2, 17, 3, 64}, Shape{37, 2, 13}}) {
    CAPTURE(part_type, whole_type, shape);
    Merging(part_type, whole_type, shape, 3).verify();
  }
}

TEST_CASE("Merge is right for any count of parts, shape and strides", "[merge]") {
  for (const int count : {1, 2, TW_MAX_PARTS})
    Merging(TW_FLOAT16, TW_FLOAT16, {1, 40, 2, 24}, count).verify();
  for (const Shape& shape : {Shape{0, 3, 2, 8}, Shape{2, 0, 2, 8}, Shape{0, 2, 8}, Shape{5, 2, 1},
                             Shape{5, 2, 576}, Shape{target().size(70000, 700, 700), 1, 1, 8}}) {
    CAPTURE(shape);
    Merging(TW_FLOAT32, TW_FLOAT32, shape, 2).verify();
  }
  for (const Layout layout : {Layout::kHeadMajor, Layout::kSlice, Layout::kMisaligned,
                              Layout::kOddRows, Layout::kEverySecond, Layout::kReversed}) {
    CAPTURE(layout);
    Merging(TW_BFLOAT16, TW_BFLOAT16, {2, 5, 3, 16}, 2, layout).verify();
  }
}

TEST_CASE("Merge works without the merged lse and d_lse", "[merge]") {
  Merging merging(TW_FLOAT32, TW_FLOAT32, {2, 5, 3, 16}, 2);
  merging.whole.lse = merging.d_whole.lse = {};
  merging.verify();
}

TEST_CASE("In a merge, a huge lse neither overflows nor counts as empty", "[merge]") {
  const double lse = GENERATE(1e4, -1e9, 3e38, -3e38);
  Merging merging(TW_FLOAT32, TW_FLOAT32, {1, 1, 8}, 2);
  for (int p = 0; p < 2; ++p) {
    merging.parts[p].out.fill(1 + 2 * p);
    merging.parts[p].lse.fill(lse);
  }
  merging.verify();
  CHECK(merging.whole.out.get({}) == 2);
  merging.parts[0].lse.fill(-lse);
  merging.run();
  CHECK(merging.whole.out.get({}) == (lse > 0 ? 3 : 1));
}

TEST_CASE("In a merge, a NaN in a part that is not empty propagates", "[merge]") {
  Merging merging(TW_FLOAT16, TW_FLOAT16, {1, 1, 8}, 2);
  const int spoilt = GENERATE(0, 1);
  merging.parts[spoilt].out.fill(1);
  merging.parts[spoilt].lse.fill(std::nan(""));
  merging.parts[1 - spoilt].lse.fill(GENERATE(0.0, -HUGE_VAL));
  merging.run();
  CHECK(std::isnan(merging.whole.out.get({})));
  CHECK(std::isnan(merging.whole.lse.get({})));
}

TEST_CASE("Merged shards of the keys give the whole, and its gradients", "[merge][backward]") {
  // The first 101 rows see nothing of the second shard. The first carries the sink.
  const tw_dtype type = each_type();
  support::Case spec{.type = type,
                     .queries = 150,
                     .keys = 200,
                     .heads = 2,
                     .causal = true,
                     .q_offset = 30,
                     .sinks = true,
                     .float_out = type != TW_FLOAT64,
                     .backward = true};
  Attention whole(spec);
  std::vector<Pair> parts;
  spec.backward = false;
  for (const bool first : {true, false}) {
    support::Case shard = spec;
    (first ? shard.kv_lengths : shard.kv_starts) = {131};
    shard.sinks = first;
    Attention part(shard);
    run(part);
    parts.emplace_back(part.out, part.lse);
  }
  Pair merged(whole.out, whole.lse);
  context().merge(upload(parts), merged.upload());
  merged.download();
  whole.out = merged.out;
  whole.lse = merged.lse;
  whole.upload(context(), target().device, target().backend);
  whole.enqueue_backward();
  whole.download();
  // NOLINTNEXTLINE(readability-container-size-empty)
  CHECK(check_accuracy(whole, 2e6).violation + check_gradients(whole).violation == "");
}

}  // namespace conformance
