#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <sstream>

namespace support {
namespace {

using Values = std::vector<double>;

struct RowId {
  int batch, head, row;
  auto operator<=>(const RowId&) const = default;
};

struct Row {
  Values out;
  double lse = -HUGE_VAL;
  double value_terms = 0;  // The largest, over columns, of the sum of |weight * v|.
  double score_terms = 0;  // The largest, over keys that count, of the sum of |terms of the logit|.
};

// The kept set of this release, as docs/semantics.md defines it.
bool is_kept(const Case& spec, RowId id, int key) {
  const auto mix = [](std::uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return z ^ z >> 31;
  };
  constexpr std::uint64_t kWord = std::uint64_t{1} << 32;
  const std::uint64_t head = mix(mix(spec.seed) + id.batch * kWord + id.head);
  const std::uint64_t row = mix(head + (id.row + std::uint64_t{1}) * 0x9E3779B97F4A7C15U);
  const std::uint64_t x = (row + key * std::uint64_t{0x9E3779B9}) % kWord;
  const std::uint64_t product = x * (x ^ row / kWord);
  return static_cast<double>(product % kWord ^ product / kWord) >= std::floor(spec.dropout * kWord);
}

// One head's keys or values as doubles, which the rows of that head share.
Values decode(const Array& array, int batch, int kv_head, int keys, int columns) {
  Values values;
  values.reserve(static_cast<std::size_t>(keys) * columns);
  for (int key = 0; key < keys; ++key) {
    for (int c = 0; c < columns; ++c) values.push_back(array.get({batch, key, kv_head, c}));
  }
  return values;
}

// Attention for one row. Sums are taken in Sum, and each step's result is rounded to `type`: with
// fp64 that is the oracle, and with the input's type it is the unfused baseline.
template <class Sum>
Row attend(const Attention& a, RowId id, const Values& k, const Values& v, tw_dtype type) {
  const Case& spec = a.spec;
  const auto rounded = [type](Sum x) { return round_to(type, static_cast<double>(x)); };
  const double scale = spec.scale.value_or(1 / std::sqrt(spec.head_size));
  Values q(spec.head_size);
  for (int d = 0; d < spec.head_size; ++d) q[d] = a.q.get({id.batch, id.row, id.head, d});

  struct Logit {
    int key;
    double value, terms;
  };
  std::vector<Logit> logits;
  for (int key = 0; key < spec.keys; ++key) {
    const Index at{id.batch, id.head, id.row, key};
    const double bias = a.bias ? a.bias.get(at) : 0;
    if (!spec.in_reach(id.batch, id.row, key) || (a.mask && a.mask.get(at) == 0) ||
        (a.bias && bias <= lowest_of(a.bias.type()))) {
      continue;
    }
    Sum dot = 0;
    double terms = 0;
    for (std::size_t d = 0; d < q.size(); ++d) {
      const double element = k[key * q.size() + d];
      dot += static_cast<Sum>(q[d]) * static_cast<Sum>(element);
      terms += std::abs(q[d] * element * scale);
    }
    double s = rounded(rounded(dot) * scale);
    if (spec.softcap != 0)
      s = rounded(spec.softcap * rounded(std::tanh(rounded(s / spec.softcap))));
    const auto distance = static_cast<double>(std::abs(spec.position(id.batch, id.row) - key));
    const double alibi =
        a.alibi_slopes ? a.alibi_slopes.get({0, 0, id.batch, id.head}) * distance : 0;
    logits.push_back(
        {key, rounded(rounded(s - alibi) + bias), terms + std::abs(alibi) + std::abs(bias)});
  }

  Row row{.out = Values(spec.value_size),
          .lse = a.sinks ? a.sinks.get({0, 0, 0, id.head}) : -HUGE_VAL};
  if (logits.empty()) return row;
  double top = row.lse;
  for (const Logit& logit : logits) top = std::max(top, logit.value);
  Sum total = std::exp(row.lse - top);
  for (const Logit& logit : logits) total += std::exp(logit.value - top);
  row.lse = top + std::log(static_cast<double>(total));

  std::vector<Sum> sums(spec.value_size);
  Values magnitudes(spec.value_size);
  for (const Logit& logit : logits) {
    double weight = rounded(std::exp(logit.value - top) / total);
    if (weight > 1e-9) row.score_terms = std::max(row.score_terms, logit.terms);
    if (spec.dropout != 0)
      weight = is_kept(spec, id, logit.key) ? rounded(weight / (1 - spec.dropout)) : 0;
    for (std::size_t c = 0; c < sums.size(); ++c) {
      const double element = v[logit.key * sums.size() + c];
      sums[c] += static_cast<Sum>(weight) * static_cast<Sum>(element);
      magnitudes[c] += std::abs(weight * element);
    }
  }
  std::ranges::transform(sums, row.out.begin(), rounded);
  row.value_terms = std::ranges::max(magnitudes);
  return row;
}

std::vector<RowId> choose_rows(const Case& spec, double budget) {
  const std::int64_t all = std::int64_t{spec.batch} * spec.heads * spec.queries;
  const double row_cost = (spec.keys + 1.0) * (spec.head_size + spec.value_size);
  const auto affordable = static_cast<std::int64_t>(std::max(budget / row_cost, 8.0));
  std::vector<RowId> rows;
  if (all <= affordable) {
    for (std::int64_t i = 0; i < all; ++i) {
      rows.push_back({static_cast<int>(i / spec.queries / spec.heads),
                      static_cast<int>(i / spec.queries % spec.heads),
                      static_cast<int>(i % spec.queries)});
    }
    return rows;
  }
  // Decoding a head costs as much as several rows, so rows are drawn eight to a head.
  std::mt19937 random(spec.seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int draw = 0; std::ssize(rows) < affordable; ++draw) {
    const int batch = draw == 0 ? spec.batch - 1 : below(spec.batch);
    const int head = draw == 0 ? spec.heads - 1 : below(spec.heads);
    if (draw < 2) rows.insert(rows.end(), {{batch, head, 0}, {batch, head, spec.queries - 1}});
    for (int i = 0; i < 8; ++i) rows.push_back({batch, head, below(spec.queries)});
  }
  std::ranges::sort(rows);
  return rows;
}

// Equal infinities, or two NaNs, are 0 apart. Any other pair with one of them is infinitely far.
double distance(double found, double expected) {
  if (found == expected || (std::isnan(found) && std::isnan(expected))) return 0;
  return std::isfinite(found - expected) ? std::abs(found - expected) : HUGE_VAL;
}

}  // namespace

Accuracy check_accuracy(const Attention& attention, double budget) {
  const Case& spec = attention.spec;
  const std::vector<RowId> ids = choose_rows(spec, budget);
  std::vector<Row> expected;
  Accuracy result{.rows = std::ssize(ids)};
  double baseline_lse_error = 0;

  Values k;
  Values v;
  std::pair<int, int> decoded{-1, -1};
  for (const RowId id : ids) {
    if (const std::pair head{id.batch, id.head / (spec.heads / spec.kv_heads)}; head != decoded) {
      decoded = head;
      k = decode(attention.k, head.first, head.second, spec.keys, spec.head_size);
      v = decode(attention.v, head.first, head.second, spec.keys, spec.value_size);
    }
    if (spec.type == TW_FLOAT64) {
      expected.push_back(attend<long double>(attention, id, k, v, TW_FLOAT64));
      continue;
    }
    const Row& exact = expected.emplace_back(attend<double>(attention, id, k, v, TW_FLOAT64));
    const Row baseline = attend<float>(attention, id, k, v, spec.type);
    baseline_lse_error = std::max(baseline_lse_error, distance(baseline.lse, exact.lse));
    for (int c = 0; c < spec.value_size; ++c) {
      result.baseline_error =
          std::max(result.baseline_error, distance(baseline.out[c], exact.out[c]));
    }
  }

  const auto allowance = [](double baseline) { return std::isfinite(baseline) ? 2 * baseline : 0; };
  const double accumulator_epsilon = epsilon_of(attention.lse.type());
  const double epsilon = std::max(epsilon_of(spec.type), epsilon_of(attention.out.type()));
  const auto compare = [&](const char* what, RowId id, double found, double wanted,
                           double tolerance) {
    const double error = distance(found, wanted);
    if (error != 0 && !(error <= tolerance) && result.violation.empty()) {
      std::ostringstream text;
      text.precision(17);
      text << what << " at batch " << id.batch << ", head " << id.head << ", row " << id.row
           << " is " << found << "; expected " << wanted << " within " << tolerance;
      result.violation = text.str();
    }
    return error;
  };
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const RowId id = ids[i];
    const Row& row = expected[i];
    // A weight is exp(logit - lse), so the rounding of that sum is its relative error.
    const double exponent_terms =
        1 + row.score_terms + (std::isfinite(row.lse) ? std::abs(row.lse) : 0);
    const double floor = (epsilon + accumulator_epsilon * exponent_terms) * row.value_terms;
    // An empty row must be exactly 0.
    const double tolerance = row.value_terms == 0 ? 0
                                                  : allowance(result.baseline_error) + floor +
                                                        smallest_of(attention.out.type());
    for (int c = 0; c < spec.value_size; ++c) {
      const double found = attention.out.get({id.batch, id.row, id.head, c});
      result.error = std::max(result.error, compare("out", id, found, row.out[c], tolerance));
    }
    // The LSE never passes through a 16-bit type, so it is held to the accumulator's precision,
    // which shows one wrong key among thousands. A GPU's tanh has only the baseline's.
    const double lse_tolerance = 4 * accumulator_epsilon * exponent_terms +
                                 (spec.softcap != 0 ? allowance(baseline_lse_error) : 0);
    compare("lse", id, attention.lse.get({0, id.batch, id.head, id.row}), row.lse, lse_tolerance);
  }
  return result;
}

}  // namespace support
