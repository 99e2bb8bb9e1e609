#include "support/reference.hpp"

namespace support::reference {

void Logits::compute(RowId id, Span q, const Matrix& k, std::span<const int> candidates) {
  const Case& spec = a_.spec;
  const Reach reach = spec.reach(id.batch, id.row);
  const double lowest_bias = lowest_of(a_.bias.type());
  keys.clear();
  biases_.clear();
  for (const int key : candidates) {
    if (!reach.has(key)) continue;
    const Index at{id.batch, id.head, id.row, key};
    const double bias = a_.bias ? a_.bias.get(at) : 0;
    if ((a_.mask && a_.mask.get(at) == 0) || (bias < 0 && bias <= lowest_bias)) continue;
    if (const Array& pattern = a_.block_pattern;
        pattern && (key >= pattern.shape()[3] || pattern.get(at) == 0))
      continue;
    if (const std::int64_t token = key - spec.position(id.batch, 0); a_.tree_mask && token >= 0) {
      if (token >= spec.queries || a_.tree_mask.get({0, id.batch, id.row, token}) == 0) continue;
    }
    keys.push_back(key);
    biases_.push_back(bias);
  }
  dot_products(q, k, keys, type_, products_);

  const auto rounded = [type = type_](double x) { return rounded_to(type, x); };
  const double scale = spec.score_scale();
  const double softcap = spec.softcap;
  const double slope = a_.alibi_slopes ? a_.alibi_slopes.get({0, 0, id.batch, id.head}) : 0;
  double squares = 0;
  logits.resize(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    double s = rounded(rounded(products_[i].value) * scale);
    double tanh = 0;
    if (softcap != 0) {
      tanh = rounded(std::tanh(rounded(s / softcap)));
      s = rounded(softcap * tanh);
    }
    squares += s * s;
    const double alibi = slope * static_cast<double>(std::abs(reach.position - keys[i]));
    logits[i] = {.value = rounded(rounded(s - alibi) + biases_[i]),
                 .capped = s,
                 .magnitudes = products_[i].magnitudes * std::abs(scale) + std::abs(alibi) +
                               std::abs(biases_[i]),
                 .cap_slope = 1 - tanh * tanh};
  }
  spread = keys.empty() ? 0 : std::sqrt(squares / static_cast<double>(keys.size()));
}

WeightErrors::WeightErrors(const Attention& attention)
    : accumulator_epsilon(epsilon_of(attention.lse.type())),
      type_(attention.spec.type),
      head_size_(attention.spec.head_size),
      worst_case_dots_(attention.spec.worst_case_dots),
      roundoff_(epsilon_of(type_) / 2),
      // The PTX manual gives tanh.approx a relative error of 2^-11.
      tanh_error_(attention.spec.softcap != 0 && bytes_of(type_) <= 2 ? 0x1p-11 : 0) {}

double WeightErrors::of_accumulation(double terms, double spread) const {
  if (bytes_of(type_) > 2) return accumulator_epsilon * std::sqrt(terms);
  // Tensor cores truncate. An MMA of 8 or more terms loses half an ulp on average, towards zero.
  if (type_ != TW_FLOAT8_E4M3) return accumulator_epsilon * (std::sqrt(terms) + terms / 16);
  // In fp8 that half ulp is 2^-14 of the accumulator, and it is lost by each MMA of 32 terms and by
  // each term, which is about 1 / sqrt(n) of a sum of n. Shrinking the logits by a fraction shrinks
  // the output by that fraction of their variance.
  const auto shrinkage = [](double n) { return 0x1p-14 * (n / 32 + std::sqrt(n)); };
  return shrinkage(std::min(terms, 640.0)) + shrinkage(head_size_) * square(spread);
}

}  // namespace support::reference
