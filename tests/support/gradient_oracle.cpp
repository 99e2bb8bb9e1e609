// The reference for the backward pass. With dP = dO.v (times dropout's factor):
//
//   delta = sum of P dP - d_lse        dS = P (dP - delta)
//
// The floor of the accuracy rule follows from where a fused kernel must round. Let u = eps / 2.
//
//   delta   It is formed from `out`, which was rounded (u * sum of |dO out|) after being summed
//           from rounded weights (u * sum of P |dP|). Call those two sums, with |d_lse|, R.
//   dS, P   Each is rounded before its product, and the gradient is rounded after it. That is 2u
//           of P for dV, and for the rest 2u of |dS|, which with delta's error stays within
//           eps * P (|dP| + R). Below the type's normal range, the step is its smallest value.
//   lse     P inherits its error, which is at most 4 * accumulator_eps * (1 + T + |lse|).
//   dO.v    These sums may cancel, and keep an error of 4 * accumulator_eps of their terms.

#include <algorithm>
#include <limits>
#include <random>
#include <sstream>

#include "support/oracle.hpp"
#include "support/reference.hpp"

namespace support {
namespace {

using namespace reference;

struct Output {
  const char* name;
  Array Attention::* array;
};
enum OutputId : std::uint8_t { kQ, kK, kV, kBias, kSinks };
constexpr std::array<Output, 5> kOutputs{{{"d_q", &Attention::d_q},
                                          {"d_k", &Attention::d_k},
                                          {"d_v", &Attention::d_v},
                                          {"d_bias", &Attention::d_bias},
                                          {"d_sinks", &Attention::d_sinks}}};

// One gradient along its last axis.
template <class Sum>
struct Line {
  OutputId output;
  Index at;
  std::vector<Sum> sums;
  Values floors;

  Line(OutputId which, Index start, std::int64_t size)
      : output(which), at(start), sums(size), floors(size) {}

  void add(double factor, double error, Span x) {
    add_multiple(sums.data(), factor, floors.data(), error, x);
  }
  void add_at(std::int64_t c, double term, double error) {
    sums[c] += static_cast<Sum>(term);
    floors[c] += error;
  }
  [[nodiscard]] Index index(std::size_t c) const {
    return {at[0], at[1], at[2], static_cast<std::int64_t>(c)};
  }
};

// Every so many groups (a sequence's key/value head and its query heads); in those, every so many
// rows and keys, and the last ones.
struct Sample {
  int group_step = 1;
  int step = 1;
};

Sample choose_sample(const Case& spec, double budget) {
  double cost = 0;
  for (int b = 0; b < spec.batch; ++b) cost += 1.0 * spec.q_length(b) * spec.kv_length(b);
  cost *= 1.0 * spec.heads * (spec.head_size + spec.value_size);
  if (cost <= budget || spec.d_bias) return {};
  // A row and a key cost alike. An odd step comes by every lane of a tile.
  const double thinning = 2 * cost / budget;
  const int step =
      static_cast<int>(std::min(thinning, std::max(spec.queries, spec.keys) / 8.0)) | 1;
  return {std::max(static_cast<int>(thinning / step), 1), step};
}

template <class Sum>
class Differentiator {
 public:
  Differentiator(const Attention& attention, Sample sample, tw_dtype type)
      : a_(attention), spec_(attention.spec), type_(type), random_(spec_.seed) {
    if (spec_.d_sinks) sinks_.emplace(kSinks, Index{}, spec_.heads);
    if (spec_.d_bias) {
      a_.bias.for_each([&](const Index& i) {
        if (i[3] == 0) bias_.emplace_back(kBias, i, a_.bias.shape()[3]);
      });
    }
    const int groups = spec_.batch * spec_.kv_heads;
    for (int group = 0; group < groups; ++group) {
      const bool chosen = (groups - 1 - group) % sample.group_step == 0;
      if (chosen || sinks_)
        add_group(group / spec_.kv_heads, group % spec_.kv_heads, chosen ? sample.step : 0);
    }
    std::ranges::move(bias_, std::back_inserter(lines));
    if (sinks_) lines.push_back(*sinks_);
  }

  std::vector<Line<Sum>> lines;

 private:
  struct Pair : Logit {
    double gain;  // Dropout's.
    Dot d_weight;
  };

  struct Row {
    double top = -HUGE_VAL;  // A weight is exp(logit - top) / total.
    double total = 1;
    double delta = 0;
    double delta_terms = 0;    // R.
    double product_terms = 0;  // The mean of the terms of dO.v.
    double score_terms = 0;    // T.

    [[nodiscard]] double weight(double logit) const {
      return std::exp(std::min(logit - top, 0.0)) / total;
    }
  };

  [[nodiscard]] double rounded(double x) const { return rounded_to(type_, x); }

  // With a step of 0, only the sinks get their share.
  void add_group(int b, int kv_head, int step) {
    const Rows keys = step == 0 ? Rows{} : spec_.key_rows(b);
    k_.load(a_.k, b, kv_head, keys, spec_.head_size);
    v_.load(a_.v, b, kv_head, keys, spec_.value_size);
    const auto chooser = [&](int length) {
      return [=, phase = random_() % 1024](int i) {
        return step != 0 && ((i + phase) % step == 0 || i == length - 1);
      };
    };
    const auto is_chosen_key = chooser(spec_.kv_length(b));
    std::vector<int> all_keys;
    std::vector<int> chosen_keys;
    key_lines_.assign(keys.count, -1);
    for (int key = 0; key < keys.count; ++key) {
      all_keys.push_back(key);
      if (!is_chosen_key(key)) continue;
      chosen_keys.push_back(key);
      key_lines_[key] = std::ssize(lines);
      lines.emplace_back(kK, Index{b, keys.first + key, kv_head}, spec_.head_size);
      lines.emplace_back(kV, Index{b, keys.first + key, kv_head}, spec_.value_size);
    }
    const int group_size = spec_.heads / spec_.kv_heads;
    for (int head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
      const auto is_chosen_row = chooser(spec_.q_length(b));
      for (int row = 0; row < spec_.query_rows(b).count; ++row)
        add_row({b, head, row}, is_chosen_row(row), is_chosen_row(row) ? all_keys : chosen_keys);
    }
  }

  // A chosen row is worked out from q, k and v alone. Any other only contributes to the chosen
  // keys, and takes its lse and delta from the forward pass, which is checked by itself.
  void add_row(RowId id, bool chosen, const std::vector<int>& keys) {
    const Rows own{static_cast<int>(element_of(spec_, id)[1]), 1};
    q_.load(a_.q, id.batch, id.head, own, keys.empty() ? 1 : spec_.head_size);
    d_out_.load(a_.d_out, id.batch, id.head, own, spec_.value_size);
    const Logits<Sum> logits(a_, id, q_[0], type_);
    pairs_.clear();
    for (const int key : keys) {
      const std::optional<Logit> logit = logits.of(key, k_[key]);
      if (!logit) continue;
      const double gain =
          spec_.dropout == 0 || is_kept(spec_, id, key) ? 1 / (1 - spec_.dropout) : 0;
      const Dot product = dot<Sum>(d_out_[0], v_[key]);
      pairs_.push_back(
          {*logit, gain, {rounded(rounded(product.value) * gain), product.terms * gain}});
    }
    Dot given;
    if (id.row < spec_.q_length(id.batch)) {
      out_.load(a_.out, id.batch, id.head, own, spec_.value_size);
      given = dot<Sum>(d_out_[0], out_[0]);
    }
    Row row = chosen ? sum_row(id)
                     : Row{.top = a_.lse.get(entry_of(spec_, id)),
                           .delta = given.value,
                           .product_terms = given.terms};
    if (chosen) lines.emplace_back(kQ, element_of(spec_, id), spec_.head_size);
    if (row.top == -HUGE_VAL) return;
    const double d_lse = a_.d_lse ? a_.d_lse.get(entry_of(spec_, id)) : 0;
    row.delta -= d_lse;
    row.delta_terms += given.terms + std::abs(d_lse);
    spread_row(id, row, chosen, q_[0], d_out_[0]);
  }

  [[nodiscard]] Row sum_row(RowId id) const {
    const double sink = a_.sinks ? a_.sinks.get({0, 0, 0, id.head}) : -HUGE_VAL;
    Row row{.top = sink};
    if (pairs_.empty()) return row;
    for (const Pair& pair : pairs_) row.top = std::max(row.top, pair.value);
    Sum total = std::exp(sink - row.top);
    for (const Pair& pair : pairs_) total += std::exp(pair.value - row.top);
    row.total = static_cast<double>(total);
    Sum delta = 0;
    for (const Pair& pair : pairs_) {
      const double weight = rounded(row.weight(pair.value));
      delta += static_cast<Sum>(weight) * static_cast<Sum>(pair.d_weight.value);
      row.delta_terms += weight * std::abs(pair.d_weight.value);
      row.product_terms += weight * pair.d_weight.terms;
      if (weight > 1e-9) row.score_terms = std::max(row.score_terms, pair.terms);
    }
    row.delta = static_cast<double>(delta);
    return row;
  }

  void spread_row(RowId id, const Row& row, bool chosen, Span q, Span d_out) {
    const double lse = row.top + std::log(row.total);
    // A weight's error, and that of dS. An exponential may flush to 0 below the normal range.
    const auto errors = [&](double weight, double score_terms, Dot d_weight) {
      const double exponent_terms = 1 + std::max(score_terms, row.score_terms) + std::abs(lse);
      const double error = weight * (epsilon_ + sum_error_ * exponent_terms) + flushed_;
      return std::pair{error, error * (std::abs(d_weight.value) + row.delta_terms) +
                                  weight * sum_error_ * (d_weight.terms + row.product_terms)};
    };
    if (sinks_) {
      const double weight = rounded(row.weight(a_.sinks.get({0, 0, 0, id.head})));
      sinks_->add_at(id.head, rounded(-weight * row.delta), errors(weight, 0, {}).second);
    }
    const double scale = spec_.score_scale();
    for (const Pair& pair : pairs_) {
      const double weight = rounded(row.weight(pair.value));
      const double d_logit = rounded(weight * (pair.d_weight.value - row.delta));
      const double d_dot = rounded(rounded(d_logit * pair.cap_slope) * scale);
      const auto [weight_error, logit_error] = errors(weight, pair.terms, pair.d_weight);
      const double dot_error = (logit_error + smallest_) * std::abs(scale);
      if (chosen) lines.back().add(d_dot, dot_error, k_[pair.key]);
      if (const std::int64_t line = key_lines_[pair.key]; line >= 0) {
        lines[line].add(d_dot, dot_error, q);
        lines[line + 1].add(rounded(weight * pair.gain), (weight_error + smallest_) * pair.gain,
                            d_out);
      }
      if (spec_.d_bias) {
        const Index& shape = a_.bias.shape();
        bias_[(id.batch % shape[0] * shape[1] + id.head % shape[1]) * shape[2] + id.row % shape[2]]
            .add_at(pair.key % shape[3], d_logit, logit_error + smallest_);
      }
    }
  }

  const Attention& a_;
  const Case& spec_;
  tw_dtype type_;
  double epsilon_ = std::max(epsilon_of(spec_.type), epsilon_of(a_.out.type()));
  double sum_error_ = 4 * epsilon_of(a_.lse.type());
  double smallest_ = smallest_of(spec_.type);
  double flushed_ = std::numeric_limits<float>::min();
  std::mt19937 random_;

  Matrix k_, v_;
  Matrix q_, out_, d_out_;               // One row of each.
  std::vector<std::int64_t> key_lines_;  // Where a chosen key's d_k is in `lines`. d_v is next.
  std::vector<Pair> pairs_;
  std::vector<Line<Sum>> bias_;
  std::optional<Line<Sum>> sinks_;
};

using Errors = std::array<double, kOutputs.size()>;

template <class Sum>
Errors baseline_errors(const Attention& attention, Sample sample,
                       const std::vector<Line<Sum>>& exact) {
  Errors errors{};
  const auto lines = Differentiator<float>(attention, sample, attention.spec.type).lines;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    for (std::size_t c = 0; c < lines[i].sums.size(); ++c) {
      const double error = distance(round_to(attention.spec.type, lines[i].sums[c]),
                                    static_cast<double>(exact[i].sums[c]));
      errors.at(lines[i].output) = std::max(errors.at(lines[i].output), error);
    }
  }
  return errors;
}

std::string describe(OutputId output, const Index& at, double found, const std::string& wanted) {
  std::ostringstream text;
  text.precision(17);
  text << kOutputs.at(output).name << " at (" << at[0] << ", " << at[1] << ", " << at[2] << ", "
       << at[3] << ") is " << found << "; expected " << wanted;
  return text.str();
}

template <class Sum>
Accuracy compare(const Attention& attention, const std::vector<Line<Sum>>& exact,
                 const Errors& baseline) {
  Accuracy result{.baseline_error = std::max({baseline[kQ], baseline[kK], baseline[kV]}),
                  .rows = std::ssize(exact)};
  Values row;
  for (const Line<Sum>& line : exact) {
    const Array& array = attention.*kOutputs.at(line.output).array;
    const double unfused = baseline.at(line.output);
    const double allowance = (std::isfinite(unfused) ? 3 * unfused : 0) + smallest_of(array.type());
    // Only fp64 has gradients of a narrower type than its own.
    const double narrowing =
        bytes_of(array.type()) < bytes_of(attention.spec.type) ? epsilon_of(array.type()) : 0;
    row.resize(line.sums.size());
    array.get_row(line.index(0), row);
    for (std::size_t c = 0; c < line.sums.size(); ++c) {
      const auto wanted = static_cast<double>(line.sums[c]);
      const double found = row[c];
      // A sum of no terms must be exactly 0.
      const double tolerance =
          line.floors[c] == 0 ? 0 : allowance + line.floors[c] + narrowing * std::abs(wanted);
      if (line.output <= kV) result.error = std::max(result.error, distance(found, wanted));
      if (std::abs(found - wanted) <= tolerance || !result.violation.empty()) continue;
      std::ostringstream text;
      text.precision(17);
      text << wanted << " within " << tolerance;
      result.violation = describe(line.output, line.index(c), found, text.str());
    }
  }
  return result;
}

// Outputs start as NaN, so this also finds what a sample would miss: an element left unwritten.
std::string find_non_finite(const Attention& attention) {
  const Case& spec = attention.spec;
  for (const OutputId output : {kQ, kK, kV}) {
    const Array& array = attention.*kOutputs.at(output).array;
    Values row(array.shape()[3]);
    for (int b = 0; b < spec.batch; ++b) {
      const Rows rows = output == kQ ? spec.query_rows(b) : spec.key_rows(b);
      for (Index i{b, rows.first}; i[1] < rows.first + rows.count; ++i[1]) {
        for (i[2] = 0; i[2] < array.shape()[2]; ++i[2]) {
          array.get_row(i, row);
          const auto bad = std::ranges::find_if(row, [](double x) { return !std::isfinite(x); });
          if (bad != row.end())
            return describe(output, {i[0], i[1], i[2], bad - row.begin()}, *bad, "a number");
        }
      }
    }
  }
  return {};
}

template <class Sum>
Accuracy check(const Attention& attention, Sample sample, Baseline baseline) {
  const auto exact = Differentiator<Sum>(attention, sample, TW_FLOAT64).lines;
  Accuracy result = compare(attention, exact, {});
  if (attention.spec.type != TW_FLOAT64 &&
      (baseline == Baseline::kAlways || !result.violation.empty())) {
    result = compare(attention, exact, baseline_errors(attention, sample, exact));
  }
  if (result.violation.empty()) result.violation = find_non_finite(attention);
  return result;
}

}  // namespace

Accuracy check_gradients(const Attention& attention, double budget, Baseline baseline) {
  const Sample sample = choose_sample(attention.spec, budget);
  return attention.spec.type == TW_FLOAT64 ? check<long double>(attention, sample, baseline)
                                           : check<double>(attention, sample, baseline);
}

void write_exact_gradients(Attention& attention) {
  const auto lines = Differentiator<double>(attention, {}, TW_FLOAT64).lines;
  for (const Line<double>& line : lines) {
    for (std::size_t c = 0; c < line.sums.size(); ++c)
      (attention.*kOutputs.at(line.output).array).set(line.index(c), line.sums[c]);
  }
}

}  // namespace support
