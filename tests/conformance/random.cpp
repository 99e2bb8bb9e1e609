// Seeded random problems, with the options mixed at will.

#include <random>
#include <utility>

#include "catch.hpp"
#include "conformance/caches.hpp"

namespace conformance {
namespace {

using support::Case;
using support::Layout;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}
  int between(int lowest, int highest) {
    return lowest + static_cast<int>(engine_() % (highest - lowest + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }

  std::vector<int> maybe_list(int size, int lowest, int highest) {
    std::vector<int> values(one_in(4) ? size : 0);
    for (int& value : values) value = between(lowest, highest);
    return values;
  }

 private:
  std::mt19937_64 engine_;
};

void draw_shape(Dice& dice, Case& spec) {
  const int step = target().tuned ? 8 : 1;
  spec.type = target().types[dice.between(0, static_cast<int>(target().types.size()) - 1)];
  spec.batch = dice.between(1, 3);
  spec.queries = dice.between(1, dice.one_in(3) ? 20 : 300);
  spec.keys = dice.between(1, dice.one_in(4) ? 20 : 500);
  spec.kv_heads = dice.between(1, 2);
  spec.heads = spec.kv_heads * dice.between(1, 3);
  spec.head_size = step * dice.between(1, (dice.one_in(2) ? 96 : 256) / step);
  spec.value_size = dice.one_in(4) ? step * dice.between(1, 256 / step) : spec.head_size;
  spec.float_out = dice.one_in(6);
  const auto last = static_cast<int>(target().tuned ? Layout::kShared : Layout::kReversed);
  for (Layout& layout : spec.layouts)
    layout = static_cast<Layout>(dice.one_in(2) ? 0 : dice.between(0, last));
  if (spec.layouts[3] == Layout::kShared) spec.layouts[3] = Layout::kDense;
}

void draw_visibility(Dice& dice, Case& spec) {
  spec.causal = dice.one_in(2);
  if (dice.one_in(3)) spec.left = dice.between(0, 300);
  if (dice.one_in(4)) spec.right = dice.between(0, 200);
  spec.q_offsets = dice.maybe_list(spec.batch, -100, spec.keys);
  if (spec.q_offsets.empty() && dice.one_in(4)) spec.q_offset = dice.between(-100, spec.keys);
  spec.q_lengths = dice.maybe_list(spec.batch, 0, spec.queries);
  const int middle = dice.between(0, spec.keys);
  spec.kv_starts = dice.maybe_list(spec.batch, 0, middle);
  spec.kv_lengths = dice.maybe_list(spec.batch, middle, spec.keys);
}

void draw_modifiers(Dice& dice, Case& spec) {
  const auto broadcast_shape = [&] {
    support::Shape shape{spec.batch, spec.heads, spec.queries, spec.keys};
    for (std::int64_t& extent : shape) extent = dice.one_in(3) ? 1 : extent;
    return shape;
  };
  if (dice.one_in(3)) spec.softcap = dice.between(1, 50);
  if (dice.one_in(3)) spec.alibi = {spec.batch, spec.heads};
  if (dice.one_in(3)) spec.bias = broadcast_shape();
  if (dice.one_in(3)) spec.mask = broadcast_shape();
  if (dice.one_in(3)) spec.dropout = dice.between(1, 8) / 10.0;
  spec.float_bias = dice.one_in(2);
  spec.score_layout = static_cast<Layout>(dice.between(0, static_cast<int>(Layout::kReversed)));
}

void draw_options(Dice& dice, Case& spec) {
  draw_visibility(dice, spec);
  spec.sinks = dice.one_in(4);
  if (dice.one_in(3)) spec.scale = dice.between(-2, 12) / 10.0;
  if (dice.one_in(2)) draw_modifiers(dice, spec);
}

Case draw_problem(Dice& dice, Case spec, bool packed) {
  draw_shape(dice, spec);
  draw_options(dice, spec);
  if (!packed) return spec;

  spec.bias = spec.mask = {};
  const auto counts = [&](int longest) {
    std::vector<int> values(spec.batch);
    for (int& value : values) value = dice.one_in(6) ? 0 : dice.between(1, longest);
    return values;
  };
  const std::vector<int> queries = counts(spec.queries);
  spec = spec.packed(queries, counts(spec.keys));
  spec.spare_rows = dice.between(0, 3);
  for (int b = 0; b < spec.batch; ++b) {
    if (!spec.q_lengths.empty()) spec.q_lengths[b] = spec.q_length(b);
    if (!spec.kv_lengths.empty()) spec.kv_lengths[b] = spec.kv_length(b);
    if (!spec.kv_starts.empty()) spec.kv_starts[b] = std::min(spec.kv_starts[b], spec.kv_length(b));
  }
  return spec;
}

// A step of a server: mostly decoding, dense or packed beside chunks of prefill.
Case draw_step(Dice& dice, Cache cache, Case spec) {
  draw_shape(dice, spec);
  spec.queries = dice.between(1, dice.one_in(3) ? 150 : 8);
  if (dice.one_in(3)) spec.keys = dice.between(1, target().size(9000, 2000, 700));
  if (spec.queries <= 8) spec.heads = spec.kv_heads * dice.between(1, 12);
  draw_options(dice, spec);
  spec.batch_invariant = dice.one_in(3);
  if (cache == Cache::kPaged || (cache == Cache::kFp8 && dice.one_in(2))) {
    spec.page_size = dice.one_in(2) ? 1 << dice.between(0, 8) : dice.between(1, 300);
    spec.shared_pages = dice.between(0, 2);
    spec.placement = dice.between(0, 9);
  }
  if (cache == Cache::kFp8) {
    const auto scales = [&] {
      if (dice.one_in(5)) return support::Shape{};
      return support::Shape{dice.one_in(3) ? 1 : spec.batch, dice.one_in(3) ? 1 : spec.kv_heads};
    };
    if (support::bytes_of(spec.type) != 2) spec.type = TW_BFLOAT16;
    spec.fp8_cache = true;
    spec.k_scale = scales();
    spec.v_scale = scales();
    spec.signed_scales = dice.one_in(4);
  }
  if (dice.one_in(2)) return spec;
  std::vector<int> counts(spec.batch);
  for (int& count : counts) count = dice.between(0, dice.one_in(2) ? spec.queries : 8);
  spec.bias = spec.mask = {};
  spec.q_lengths = {};
  return spec.packed(counts, {});
}

void random_steps(Cache cache) {
  const std::uint64_t first = 3000 + 1000 * static_cast<int>(cache);
  for (std::uint64_t seed = first; std::cmp_less(seed - first, target().size(100, 15, 8)); ++seed) {
    Dice dice(seed);
    conform(draw_step(dice, cache, {.seed = seed}));
  }
}

Case with_gradients(Dice& dice, Case spec) {
  spec.backward = true;
  spec.d_lse = dice.one_in(3);
  spec.d_bias = !spec.bias.empty() && spec.flops() < 1e8;  // Its oracle cannot sample.
  spec.d_sinks = spec.sinks;
  spec.float_gradients = dice.one_in(5);
  spec.deterministic = dice.one_in(3);
  const auto last = static_cast<int>(target().tuned ? Layout::kSlice : Layout::kReversed);
  for (Layout& layout : spec.gradient_layouts) {
    layout = static_cast<Layout>(dice.one_in(2) ? 0 : dice.between(0, last));
    if (layout == Layout::kShared) layout = Layout::kDense;
  }
  return spec;
}

}  // namespace

TEST_CASE("Random problems match the oracle") {
  for (std::uint64_t seed = 2; std::cmp_less(seed, target().size(250, 100, 100)); ++seed) {
    Dice dice(seed);
    conform(draw_problem(dice, {.seed = seed}, false));
  }
}

TEST_CASE("Random packed problems match the oracle", "[packed]") {
  for (std::uint64_t seed = 1000; std::cmp_less(seed - 1000, target().size(30, 20, 15)); ++seed) {
    Dice dice(seed);
    conform(draw_problem(dice, {.seed = seed}, true));
  }
}

TEST_CASE("The gradients of random problems match the oracle", "[backward]") {
  for (std::uint64_t seed = 2000; std::cmp_less(seed - 2000, target().size(100, 60, 30)); ++seed) {
    Dice dice(seed);
    conform(with_gradients(dice, draw_problem(dice, {.seed = seed}, seed % 4 == 0)));
  }
}

TEST_EACH_CACHE("Random serving steps match the oracle", "[decode]", random_steps)

}  // namespace conformance
