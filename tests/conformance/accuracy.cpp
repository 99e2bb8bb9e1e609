// Inputs on which rounding errors add up with one sign, or fall below a type's normal range.

#include <cmath>

#include "catch.hpp"
#include "conformance/target.hpp"

namespace conformance {

using support::Attention;
using support::Index;

TEST_CASE("With q = k, every term of a logit is positive, and the results meet the bound",
          "[backward]") {
  const tw_dtype type = each_type();
  // The largest head, whose dot product is the longest sum. A scale of 1 makes the logits large.
  for (const int head_size : {192, target().tuned ? 256 : 576}) {
    for (const std::optional<double> scale : {std::optional<double>{}, {1.0}}) {
      Attention attention({.type = type,
                           .queries = target().size(600, 200, 40),
                           .head_size = head_size,
                           .scale = scale,
                           .backward = true,
                           .worst_case_dots = true});
      attention.k.generate([&](const Index& i) { return attention.q.get(i); });
      verify(attention);
    }
  }
}

TEST_CASE("With one large channel in q and k, the results meet the bound") {
  // Every later term of q.k is added to a large partial sum, which a tensor core truncates.
  const tw_dtype type = each_type();
  for (const int queries : {2, 70}) {
    Attention attention(
        {.type = type, .queries = queries, .keys = 100, .head_size = 256, .worst_case_dots = true});
    for (support::Array* operand : {&attention.q, &attention.k})
      operand->generate(
          [&](const Index& i) { return i[3] == 0 ? 128 : std::abs(operand->get(i)); });
    verify(attention);
  }
}

TEST_CASE("An fp32 sum over 131,072 keys keeps the small weights that follow a large one") {
  // After a logit of 22, a whole tile of unit logits adds less than half an ulp to the row sum.
  if (!target().covers({.type = TW_FLOAT32})) SKIP("the target has no fp32");
  for (const int queries : {1, 20}) {
    Attention attention(
        {.type = TW_FLOAT32, .queries = queries, .keys = 1 << 17, .head_size = 8, .scale = 1});
    attention.q.generate([](const Index& i) { return i[3] == 0 ? 1 : 0; });
    attention.k.set({}, 22);
    // The second column of out is a sum of terms of one sign.
    for (int key = 0; key < attention.spec.keys; ++key)
      attention.v.set({0, key, 0, 1}, 1 + (key > 0));
    verify(attention);
  }
}

TEST_CASE("Gradients meet the bound when v, and so out, is subnormal in fp16", "[backward]") {
  // Rounding out then costs a fixed step, whatever its size, and delta = d_out.out inherits that.
  const int keys = GENERATE(2, 5, 100);
  for (const double d_out_deviation : {1.0, 256.0}) {
    Attention attention({.queries = 70, .keys = keys, .head_size = 128, .backward = true});
    attention.v.randomise(3, 0x1p-20);
    attention.d_out.randomise(4, d_out_deviation);
    verify(attention);
  }
}

}  // namespace conformance
