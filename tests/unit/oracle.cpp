// The checks themselves must be able to fail.

#include "support/oracle.hpp"

#include <bit>
#include <cmath>
#include <numbers>

#include "catch.hpp"

namespace {

using support::Attention;
using support::Index;

// Two keys with logits 0 and 1 and values 2 and 6, solved by hand.
support::Attention solved() {
  support::Attention attention({.type = TW_FLOAT32, .keys = 2, .head_size = 1});
  attention.q.fill(1);
  attention.k.generate([](const Index& i) { return i[1]; });
  attention.v.generate([](const Index& i) { return 2 + 4 * i[1]; });
  attention.out.fill((2 + 6 * std::numbers::e) / (1 + std::numbers::e));
  attention.lse.fill(std::log(1 + std::numbers::e));
  return attention;
}

// The loss whose gradients with respect to out and lse are d_out and d_lse.
double loss_of(Attention& attention) {
  write_exact_outputs(attention);
  double loss = 0;
  attention.out.for_each(
      [&](const Index& i) { loss += attention.out.get(i) * attention.d_out.get(i); });
  attention.lse.for_each([&](const Index& i) {
    if (std::isfinite(attention.lse.get(i))) loss += attention.lse.get(i) * attention.d_lse.get(i);
  });
  return loss;
}

// A float32 problem whose gradients are central differences of the forward oracle in fp64.
Attention by_differences(support::Case spec) {
  spec.type = TW_FLOAT32;
  spec.backward = spec.d_lse = true;
  Attention single(spec);
  single.fill_unused(0);
  write_exact_outputs(single);
  spec.type = TW_FLOAT64;
  Attention twin(spec);
  for (const auto which : {&Attention::q, &Attention::k, &Attention::v, &Attention::bias,
                           &Attention::d_out, &Attention::d_lse}) {
    (twin.*which).generate([&](const Index& i) {
      const double value = (single.*which).get(i);
      return value == support::lowest_of(TW_FLOAT32) ? -HUGE_VAL : value;
    });
  }
  for (const auto& [input, gradient] : {std::pair{&twin.q, &single.d_q},
                                        {&twin.k, &single.d_k},
                                        {&twin.v, &single.d_v},
                                        {&twin.bias, &single.d_bias},
                                        {&twin.sinks, &single.d_sinks}}) {
    gradient->generate([&, array = input](const Index& i) {
      const double value = array->get(i);
      const auto at = [&](double step) {
        array->set(i, value + step);
        return std::pair{array->get(i), loss_of(twin)};
      };
      const auto above = at(0x1p-13);
      const auto below = at(-0x1p-13);
      array->set(i, value);
      return std::isinf(value) ? 0 : (above.second - below.second) / (above.first - below.first);
    });
  }
  return single;
}

Attention exactly(const support::Case& spec) {
  Attention attention(spec);
  if (attention.bias) attention.bias.fill(0);
  write_exact_outputs(attention);
  if (spec.backward) write_exact_gradients(attention);
  return attention;
}

void multiply(support::Array& array, double factor, const support::Array& source) {
  array.generate([&](const Index& i) { return source.get(i) * factor; });
}

}  // namespace

TEST_CASE("The oracle accepts a result worked out by hand") {
  const support::Accuracy accuracy = check_accuracy(solved());
  CHECK(accuracy.violation.empty());
  CHECK(accuracy.rows == 1);
}

TEST_CASE("The oracle rejects small errors, NaN and infinity") {
  const double factor = GENERATE(1 + 1e-5, std::nan(""), HUGE_VAL);
  const auto [name, member] = GENERATE(std::pair{"out", &support::Attention::out},
                                       std::pair{"lse", &support::Attention::lse});
  support::Attention attention = solved();
  (attention.*member).fill((attention.*member).get({}) * factor);
  CHECK(check_accuracy(attention).violation.starts_with(name));
}

TEST_CASE("An output that is zeroed, or scaled by 1%, fails in every type") {
  // Over this many keys the worst-case bound allows several percent in bf16, and any result in fp8.
  const tw_dtype type = GENERATE(TW_FLOAT8_E4M3, TW_BFLOAT16, TW_FLOAT16, TW_FLOAT32);
  const support::Case spec{.type = type, .queries = 128, .keys = 1024, .causal = true};
  const Attention right = exactly(spec);
  CHECK(check_accuracy(right).violation.empty());
  for (const double factor : {0.0, 0.99, 1.01}) {
    Attention wrong = right;
    multiply(wrong.out, factor, right.out);
    CAPTURE(spec.describe(), factor);
    CHECK(check_accuracy(wrong, 2e7, support::Baseline::kIfNeeded).violation.starts_with("out"));
  }
}

TEST_CASE("A gradient that is zeroed, or scaled by 1%, fails, also in a sample of rows") {
  const tw_dtype type = GENERATE(TW_BFLOAT16, TW_FLOAT16);
  const Attention right = exactly({.type = type, .queries = 400, .backward = true});
  constexpr double kBudget = 1e6;
  CHECK(check_gradients(right, kBudget).violation.empty());
  for (const auto& [name, which] :
       {std::pair{"d_q", &Attention::d_q}, {"d_k", &Attention::d_k}, {"d_v", &Attention::d_v}}) {
    for (const double factor : {0.0, 0.99, 1.01}) {
      Attention wrong = right;
      multiply(wrong.*which, factor, right.*which);
      CAPTURE(type, name, factor);
      CHECK(check_gradients(wrong, kBudget).violation.starts_with(name));
    }
  }
}

TEST_CASE("The bias check catches truncation, and the RMS check unbiased noise") {
  support::Case spec{.type = TW_BFLOAT16, .queries = 128, .keys = 1024};
  Attention wrong = exactly(spec);
  spec.float_out = true;
  const support::Array unrounded = exactly(spec).out;

  wrong.out.generate([&](const Index& i) {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(unrounded.get(i)));
    return std::bit_cast<float>(bits & 0xFFFF0000U);
  });
  CHECK(check_accuracy(wrong).violation.starts_with("out has a relative bias"));

  wrong.out.generate(
      [&](const Index& i) { return unrounded.get(i) * (i[3] % 2 == 0 ? 0.99 : 1.01); });
  CHECK(check_accuracy(wrong).violation.starts_with("out has a relative RMS error"));
}

TEST_CASE("The gradient oracle agrees with finite differences") {
  const support::Case small{.batch = 2,
                            .queries = 4,
                            .keys = 5,
                            .heads = 4,
                            .kv_heads = 2,
                            .head_size = 3,
                            .value_size = 2};
  support::Case modified = small;
  modified.causal = modified.sinks = modified.d_sinks = true;
  modified.q_offsets = {-1, 1};
  modified.q_lengths = {4, 3};
  modified.scale = -0.7;
  modified.softcap = 1.5;
  modified.alibi = {2, 4};
  modified.dropout = 0.3;
  std::vector cases{small, modified.packed({4, 3}, {2, 5})};
  modified.mask = {4, 5};
  modified.d_bias = true;
  for (const support::Shape& shape : {support::Shape{2, 4, 4, 5}, {4, 1, 5}, {2, 1, 4, 1}}) {
    modified.bias = shape;
    cases.push_back(modified);
  }
  for (const support::Case& spec : cases) {
    INFO(spec.describe());
    Attention attention = by_differences(spec);
    CHECK(check_gradients(attention).violation == "");  // NOLINT(readability-container-size-empty)
    for (const auto& [name, array] : {std::pair{"d_q", &attention.d_q},
                                      {"d_k", &attention.d_k},
                                      {"d_v", &attention.d_v},
                                      {"d_bias", &attention.d_bias},
                                      {"d_sinks", &attention.d_sinks}}) {
      if (!*array) continue;
      const support::Array right = *array;
      array->generate([&](const Index& i) { return right.get(i) * 1.001; });
      CHECK(check_gradients(attention).violation.starts_with(name));
      *array = right;
    }
  }
}

TEST_CASE("The gradients' rule catches one key, or one row, left out of the sums") {
  const tw_dtype type = GENERATE(TW_BFLOAT16, TW_FLOAT16);
  const support::Case spec{
      .type = type, .queries = 203, .keys = 333, .causal = GENERATE(false, true), .backward = true};
  const Attention right = exactly(spec);
  // The smaller budget checks one row and key in nine. In bf16, one row's share of d_k is only a
  // little above the tolerance, and such a sample can miss it.
  const std::vector budgets = type == TW_FLOAT16 ? std::vector{1e7, 2e6} : std::vector{1e7};
  for (const double budget : budgets) CHECK(check_gradients(right, budget).violation.empty());

  // d_bias is dS, which gives one key's share of d_q.
  support::Case biased = spec;
  biased.bias = {203, 333};
  biased.float_bias = biased.d_bias = true;
  const support::Array d_scores = exactly(biased).d_bias;
  Attention keyless = right;
  keyless.d_q.generate([&](const Index& i) {
    return right.d_q.get(i) - d_scores.get({0, 0, i[1], 128}) * right.k.get({0, 128, 0, i[3]}) / 8;
  });
  for (const double budget : budgets)
    CHECK(check_gradients(keyless, budget).violation.starts_with("d_q"));

  // The gradients are linear in d_out.
  Attention silenced = right;
  silenced.d_out.generate([&](const Index& i) { return i[1] == 202 ? 0 : right.d_out.get(i); });
  write_exact_gradients(silenced);
  for (const auto& [name, which] : {std::pair{"d_k", &Attention::d_k}, {"d_v", &Attention::d_v}}) {
    Attention rowless = right;
    rowless.*which = silenced.*which;
    for (const double budget : budgets) {
      const support::Accuracy accuracy = check_gradients(rowless, budget);
      CAPTURE(spec.describe(), name, budget, accuracy.error);
      CHECK(accuracy.violation.starts_with(name));
    }
  }
}

TEST_CASE("A gradient left unwritten is noticed, even outside the sample") {
  Attention attention = exactly({.queries = 100, .heads = 4, .backward = true});
  attention.d_v.set({0, 50, 1, 7}, std::nan(""));
  CHECK(check_gradients(attention, 1).violation.starts_with("d_v"));
}

TEST_CASE("The oracle multiplies each fp8 tensor by its scale") {
  // The problem that was solved by hand, with factors taken out of it.
  Attention attention({.type = TW_FLOAT8_E4M3,
                       .keys = 2,
                       .head_size = 1,
                       .float_out = true,
                       .q_scale = {1},
                       .k_scale = {1},
                       .v_scale = {1}});
  attention.q.fill(4);
  attention.k.generate([](const Index& i) { return -8 * i[1]; });
  attention.v.generate([](const Index& i) { return 1 + 2 * i[1]; });
  attention.q_scale.fill(0.25);
  attention.k_scale.fill(-0.125);
  attention.v_scale.fill(2);
  write_exact_outputs(attention);
  CHECK(attention.out.same_bytes(solved().out));
  CHECK(attention.lse.same_bytes(solved().lse));
}

TEST_CASE("Test pages hold the keys in use, with NaN and bad page numbers elsewhere") {
  const Attention attention({.batch = 3,
                             .keys = 40,
                             .heads = 2,
                             .head_size = 8,
                             .left = 20,
                             .kv_lengths = {40, 13, 22},
                             .page_size = 3,
                             .shared_pages = 4});
  const support::Pages pages = paginate(attention.spec, attention.k, attention.v);
  const auto count = static_cast<double>(pages.k.shape()[0]);
  int wrong = 0;
  int wild = 0;
  attention.v.for_each([&](const Index& i) {
    const double page = pages.table.get({0, 0, i[0], i[1] / 3});
    wild += page < 0 || page >= count;
    if (!attention.spec.in_use(static_cast<int>(i[0]), static_cast<int>(i[1]))) return;
    const Index slot{static_cast<std::int64_t>(page), i[1] % 3, i[2], i[3]};
    wrong += pages.k.get(slot) != attention.k.get(i) || pages.v.get(slot) != attention.v.get(i);
  });
  CHECK(wrong == 0);
  CHECK(wild > 0);
  CHECK(pages.table.get({0, 0, 1, 2}) == pages.table.get({0, 0, 2, 2}));
  CHECK(std::isnan(pages.v.get({0, 0, 0, 0})));
}

TEST_CASE("A packed row outside cu_seqlens that is not empty is noticed") {
  Attention attention(support::Case{.spare_rows = 1, .backward = true}.packed({2}, {3}));
  for (support::Array* array : {&attention.out, &attention.d_q, &attention.d_k, &attention.d_v})
    array->generate([](const support::Index&) { return 0; });
  CHECK_FALSE(attention.spare_rows_empty());
  attention.lse.generate([](const support::Index&) { return -HUGE_VAL; });
  attention.d_k.set({0, 2, 0, 0}, 1);
  CHECK(attention.spare_rows_empty());
  attention.d_k.set({0, 3, 0, 0}, 1);
  CHECK_FALSE(attention.spare_rows_empty());
}

TEST_CASE("A write beside the elements is noticed") {
  const std::int64_t column = GENERATE(-1, 3, 4);
  const auto layout = GENERATE(support::Layout::kDense, support::Layout::kSlice);
  support::Array array(TW_FLOAT16, {layout == support::Layout::kDense ? 1 : 2, 3}, layout);
  array.fill(1);
  CHECK(array.only_elements_changed());
  array.set({0, 0, 0, column}, 0);
  CHECK_FALSE(array.only_elements_changed());
}
