// The reference for the backward pass. With dP = dO.v (times dropout's factor):
//
//   delta = sum of P dP - d_lse        dS = P (dP - delta)
//
// The floor of the accuracy rule follows from where a fused kernel must round. Let u = eps / 2.
//
//   delta   It is formed from `out`, which was rounded (u * sum of |dO out|) after being summed
//           from rounded weights (u * sum of P |dP|). Call those two sums, with |d_lse|, R.
//           A subnormal `out` is rounded by up to half its type's smallest value, times |dO|.
//   dS, P   Each is rounded before its product, and the gradient is rounded after it. That is 2u
//           of P for dV, and for the rest 2u of |dS|, which with delta's error stays within
//           eps * P (|dP| + R). Below the type's normal range, the step is its smallest value.
//   lse     P inherits its error, which is at most 4 * accumulator_eps * (1 + T + |lse|).
//   dO.v    These sums may cancel, and keep an error of 4 * accumulator_eps of their terms.

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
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
struct Line {
  OutputId output;
  Index at;
  Values sums;
  Values floors;
  Noise noise;

  [[nodiscard]] Index index(std::size_t c) const {
    return {at[0], at[1], at[2], static_cast<std::int64_t>(c)};
  }
};

// A line of d_q, d_k or d_v before it is summed: multiples of rows of k, q or d_out.
struct RowTerms {
  std::vector<Term> terms;
  Noise noise;

  void add(const Matrix& matrix, Term term, Noise factor_noise) {
    terms.push_back(term);
    noise += factor_noise * matrix.squared_norm(term.row);
  }
  [[nodiscard]] Line sum(OutputId output, Index at, const Matrix& matrix, tw_dtype type) const {
    WeightedSum result = weighted_sum(matrix, terms, type);
    return {output, at, std::move(result.values), std::move(result.magnitudes), noise};
  }
};

// A line of d_bias or d_sinks, whose terms are scalars.
struct ScalarTerms {
  std::vector<ScalarSum> sums;
  Line line;

  ScalarTerms(OutputId output, Index at, std::int64_t size, tw_dtype type)
      : sums(size, ScalarSum(type)), line{output, at, Values(size), Values(size)} {}

  void add(std::int64_t c, double term, double error, Noise noise) {
    sums[c].add(term);
    line.floors[c] += error;
    line.noise += noise;
  }
  Line sum() {
    std::ranges::transform(sums, line.sums.begin(), &ScalarSum::value);
    return std::move(line);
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

class BackwardPass {
 public:
  BackwardPass(const Attention& attention, Sample sample, tw_dtype type)
      : a_(attention), type_(type) {
    if (spec_.d_sinks) sinks_.emplace(kSinks, Index{}, spec_.heads, type);
    if (spec_.d_bias) {
      a_.bias.for_each_row(
          [&](const Index& i) { bias_.emplace_back(kBias, i, a_.bias.shape()[3], type); });
    }
    const int groups = spec_.batch * spec_.kv_heads;
    for (int group = 0; group < groups; ++group) {
      const bool chosen = (groups - 1 - group) % sample.group_step == 0;
      if (chosen || sinks_)
        add_group(group / spec_.kv_heads, group % spec_.kv_heads, chosen ? sample.step : 0);
    }
    for (ScalarTerms& terms : bias_) lines.push_back(terms.sum());
    if (sinks_) lines.push_back(sinks_->sum());
  }

  std::vector<Line> lines;

 private:
  // A query row and a key that it sees.
  struct Pair {
    double weight;
    double gain;  // Dropout's.
    Dot d_weight;
  };

  struct Row {
    double top = -HUGE_VAL;  // A weight is exp(logit - top) / total.
    double total = 1;
    double delta = 0;
    double delta_terms = 0;      // R.
    double delta_squares = 0;    // The sum of the squares of R's terms.
    double delta_underflow = 0;  // The error of delta from a subnormal out.
    double product_terms = 0;    // The mean of the terms of dO.v.
    double score_terms = 0;      // T.
  };

  struct KeyTerms {
    int key;
    RowTerms d_k, d_v;
  };

  [[nodiscard]] double rounded(double x) const { return rounded_to(type_, x); }

  // With a step of 0, only the sinks get their share.
  void add_group(int b, int kv_head, int step) {
    const Rows keys = step == 0 ? Rows{} : spec_.key_rows(b);
    const Rows used{keys.first, std::min(keys.count, spec_.kv_length(b))};
    for (Matrix* matrix : {&q_, &k_, &v_, &d_out_}) matrix->clear();
    k_.append(a_.k, b, kv_head, used);
    v_.append(a_.v, b, kv_head, used);
    const auto chooser = [&](int length) {
      return [=, phase = random_() % 1024](int i) {
        return step != 0 && ((i + phase) % step == 0 || i == length - 1);
      };
    };
    const auto is_chosen_key = chooser(spec_.kv_length(b));
    std::vector<int> all_keys(used.count);
    std::iota(all_keys.begin(), all_keys.end(), 0);
    std::vector<int> chosen_keys;
    key_terms_.clear();
    key_slots_.assign(keys.count, -1);
    for (int key = 0; key < keys.count; ++key) {
      if (!is_chosen_key(key)) continue;
      chosen_keys.push_back(key);
      key_slots_[key] = static_cast<int>(key_terms_.size());
      key_terms_.push_back({key});
    }
    const int group_size = spec_.heads / spec_.kv_heads;
    group_rows_ = 1.0 * group_size * spec_.q_length(b);
    for (int head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
      const auto is_chosen_row = chooser(spec_.q_length(b));
      for (int row = 0; row < spec_.query_rows(b).count; ++row)
        add_row({b, head, row}, is_chosen_row(row), is_chosen_row(row) ? all_keys : chosen_keys);
    }
    for (const KeyTerms& terms : key_terms_) {
      const Index at{b, keys.first + terms.key, kv_head};
      lines.push_back(terms.d_k.sum(kK, at, q_, type_));
      lines.push_back(terms.d_v.sum(kV, at, d_out_, type_));
    }
  }

  // A chosen row is worked out from q, k and v alone. Any other only contributes to the chosen
  // keys, and takes its lse and delta from the forward pass, which is checked by itself.
  void add_row(RowId id, bool chosen, const std::vector<int>& keys) {
    const Rows own{static_cast<int>(element_of(spec_, id)[1]), 1};
    const int slot = q_.rows();
    q_.append(a_.q, id.batch, id.head, own);
    d_out_.append(a_.d_out, id.batch, id.head, own);
    scores_.compute(id, q_[slot], k_, keys);
    dot_products(d_out_[slot], v_, scores_.keys, type_, products_);
    pairs_.resize(products_.size());
    for (std::size_t i = 0; i < pairs_.size(); ++i) {
      const bool kept = spec_.dropout == 0 || is_kept(spec_, id, scores_.keys[i]);
      const double gain = kept ? 1 / (1 - spec_.dropout) : 0;
      pairs_[i] = {
          0, gain, {rounded(rounded(products_[i].value) * gain), products_[i].magnitudes * gain}};
    }

    Row row = id.row < spec_.q_length(id.batch) ? delta_from_out(id, own, d_out_[slot]) : Row{};
    if (chosen) {
      recompute_softmax(id, row);
    } else {
      row.top = a_.lse.get(entry_of(spec_, id));
      for (std::size_t i = 0; i < pairs_.size(); ++i)
        pairs_[i].weight = rounded(std::exp(std::min(scores_.logits[i].value - row.top, 0.0)));
    }
    d_q_.terms.clear();
    d_q_.noise = {};
    if (row.top != -HUGE_VAL) {
      const double d_lse = a_.d_lse ? a_.d_lse.get(entry_of(spec_, id)) : 0;
      row.delta -= d_lse;
      row.delta_terms += std::abs(d_lse);
      add_terms(id, row, chosen, slot);
    }
    if (chosen) lines.push_back(d_q_.sum(kQ, element_of(spec_, id), k_, type_));
  }

  Row delta_from_out(RowId id, Rows own, Span d_out) {
    out_.clear();
    out_.append(a_.out, id.batch, id.head, own);
    const Span out = out_[0];
    Row row;
    for (int c = 0; c < spec_.value_size; ++c) {
      const double product = d_out[c] * out[c];
      row.delta += product;
      row.delta_terms += std::abs(product);
      row.delta_squares += square(product);
      row.delta_underflow += std::abs(d_out[c]);
    }
    row.delta_underflow *= smallest_out_ / 2;
    row.product_terms = row.delta_terms;
    return row;
  }

  void recompute_softmax(RowId id, Row& row) {
    const std::vector<Logit>& logits = scores_.logits;
    const double sink = a_.sinks ? a_.sinks.get({0, 0, 0, id.head}) : -HUGE_VAL;
    row.top = sink;
    row.delta = row.product_terms = 0;
    if (logits.empty()) return;
    for (const Logit& logit : logits) row.top = std::max(row.top, logit.value);
    for (std::size_t i = 0; i < logits.size(); ++i)
      pairs_[i].weight = std::exp(logits[i].value - row.top);
    ScalarSum denominator(type_);
    denominator.add(std::exp(sink - row.top));
    for (const Pair& pair : pairs_) denominator.add(pair.weight);
    row.total = denominator.value();
    ScalarSum delta(type_);
    for (std::size_t i = 0; i < logits.size(); ++i) {
      Pair& pair = pairs_[i];
      pair.weight = rounded(pair.weight / row.total);
      const double term = pair.weight * pair.d_weight.value;
      delta.add(term);
      row.delta_terms += std::abs(term);
      row.delta_squares += square(term);
      row.product_terms += pair.weight * pair.d_weight.magnitudes;
      if (pair.weight > 1e-9) row.score_terms = std::max(row.score_terms, logits[i].magnitudes);
    }
    row.delta = delta.value();
  }

  // Adds a row's terms to every gradient, with their worst-case errors and their noise.
  void add_terms(RowId id, const Row& row, bool chosen, int slot) {
    const double lse = row.top + std::log(row.total);
    const double sum_error = 4 * errors_.accumulator_epsilon;
    const double product_error = sum_error + errors_.of_dot(spec_.value_size, 1);
    const auto exponent_error = [&](double magnitudes) {
      magnitudes = std::max(magnitudes, row.score_terms);
      return sum_error * WeightErrors::exponent_terms(magnitudes, lse) +
             2 * errors_.of_dot(spec_.head_size, magnitudes);
    };
    // The error of dP - delta, apart from what the weights' errors cause.
    const auto difference_error = [&](Dot d_weight) {
      return product_error * (d_weight.magnitudes + row.product_terms) + row.delta_underflow;
    };
    // A weight's error, and that of dS. An exponential may flush to 0 below the normal range.
    const auto worst_errors = [&](double weight, double exponent, Dot d_weight) {
      const double error = weight * (epsilon_ + exponent) + kFlushed;
      return std::pair{error, error * (std::abs(d_weight.value) + row.delta_terms) +
                                  weight * difference_error(d_weight)};
    };
    // One error of delta is shared by the whole row, so it counts at three times its RMS bound.
    const double delta_noise = 9 * square(epsilon_ / 2 + exponent_error(0)) * row.delta_squares;
    if (sinks_) {
      const double sink = a_.sinks.get({0, 0, 0, id.head});
      const double weight = rounded(std::exp(std::min(sink - row.top, 0.0)) / row.total);
      const double exponent = exponent_error(0);
      const double noise = square(exponent + epsilon_ / 2) * square(row.delta) + delta_noise +
                           square(difference_error({}));
      sinks_->add(id.head, rounded(-weight * row.delta), worst_errors(weight, exponent, {}).second,
                  {square(weight) * noise + square(kFlushed)});
    }

    const double scale = spec_.score_scale();
    const double spread = scores_.spread;
    const double accumulation =
        errors_.of_accumulation(std::max<double>(k_.rows(), group_rows_), spread);
    const double underflow = std::max(smallest_, kFlushed);
    for (std::size_t i = 0; i < pairs_.size(); ++i) {
      const auto [weight, gain, d_weight] = pairs_[i];
      const Logit& logit = scores_.logits[i];
      const int key = scores_.keys[i];
      const double difference = d_weight.value - row.delta;
      const double d_logit = rounded(weight * difference);
      const double d_dot = rounded(rounded(d_logit * logit.cap_slope) * scale);

      const double exponent = exponent_error(logit.magnitudes);
      const auto [weight_error, logit_error] = worst_errors(weight, exponent, d_weight);
      const double dot_error = (logit_error + smallest_) * std::abs(scale);
      // A kernel may round P, and then dS too.
      const Noise relative = errors_.noise(logit, weight, spread, exponent + accumulation, 2);
      const Noise logit_noise =
          relative * square(d_logit) +
          Noise{square(weight) * (delta_noise + square(difference_error(d_weight))) +
                square(underflow) * (1 + square(difference))};
      const Noise dot_noise = logit_noise * square(scale);

      if (chosen) d_q_.add(k_, {key, d_dot, dot_error}, dot_noise);
      if (const int key_slot = key_slots_[key]; key_slot >= 0) {
        const Noise weight_noise =
            errors_.noise(logit, weight, spread, exponent + accumulation, 1) * square(weight) +
            Noise{square(underflow)};
        key_terms_[key_slot].d_k.add(q_, {slot, d_dot, dot_error}, dot_noise);
        key_terms_[key_slot].d_v.add(
            d_out_, {slot, rounded(weight * gain), (weight_error + smallest_) * gain},
            weight_noise * square(gain));
      }
      if (spec_.d_bias) {
        // A sum along the keys gathers errors that they share. By Cauchy-Schwarz, the square of
        // their sum is at most the sum of their squares over the weights.
        const Index& shape = a_.bias.shape();
        bias_[(id.batch % shape[0] * shape[1] + id.head % shape[1]) * shape[2] + id.row % shape[2]]
            .add(key % shape[3], d_logit, logit_error + smallest_,
                 logit_noise * (shape[3] == 1 ? 1 / std::max(weight, 1e-9) : 1));
      }
    }
  }

  static constexpr double kFlushed = std::numeric_limits<float>::min();

  const Attention& a_;
  const Case& spec_ = a_.spec;
  tw_dtype type_;
  WeightErrors errors_{a_};
  double epsilon_ = std::max(epsilon_of(spec_.type), epsilon_of(a_.out.type()));
  double smallest_ = spec_.underflow();
  double smallest_out_ = smallest_of(a_.out.type());
  std::mt19937 random_{static_cast<std::mt19937::result_type>(spec_.seed)};

  // Of the group in hand. q_ and d_out_ hold the rows of all its heads.
  Matrix k_{spec_.head_size}, v_{spec_.value_size};
  Matrix q_{spec_.head_size}, d_out_{spec_.value_size};
  double group_rows_ = 0;
  std::vector<KeyTerms> key_terms_;
  std::vector<int> key_slots_;  // Where a chosen key is in key_terms_, or -1.

  // Of the row in hand.
  Matrix out_{spec_.value_size};
  Logits scores_{a_, type_};
  std::vector<Dot> products_;
  std::vector<Pair> pairs_;
  RowTerms d_q_;

  std::vector<ScalarTerms> bias_;
  std::optional<ScalarTerms> sinks_;
};

using Errors = std::array<double, kOutputs.size()>;

Errors baseline_errors(const Attention& attention, Sample sample, const std::vector<Line>& exact) {
  Errors errors{};
  const std::vector<Line> lines = BackwardPass(attention, sample, attention.spec.type).lines;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    for (std::size_t c = 0; c < lines[i].sums.size(); ++c) {
      const double error =
          distance(round_to(attention.spec.type, lines[i].sums[c]), exact[i].sums[c]);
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

// Holds each element to its worst-case bound.
Accuracy check_elements(const Attention& attention, const std::vector<Line>& exact,
                        const Errors& baseline) {
  Accuracy result{.baseline_error = std::max({baseline[kQ], baseline[kK], baseline[kV]}),
                  .rows = std::ssize(exact)};
  Errors ratios{};
  Values row;
  for (const Line& line : exact) {
    const Array& array = attention.*kOutputs.at(line.output).array;
    const double unfused = baseline.at(line.output);
    const double allowance = (std::isfinite(unfused) ? 3 * unfused : 0) + smallest_of(array.type());
    // Only fp64 has gradients of a narrower type than its own.
    const double narrowing =
        bytes_of(array.type()) < bytes_of(attention.spec.type) ? epsilon_of(array.type()) : 0;
    double& ratio = ratios.at(line.output);
    row.resize(line.sums.size());
    array.get_row(line.index(0), row);
    for (std::size_t c = 0; c < line.sums.size(); ++c) {
      const double wanted = line.sums[c];
      const double error = std::abs(row[c] - wanted);
      // A sum of no terms must be exactly 0.
      const double tolerance =
          line.floors[c] == 0 ? 0 : allowance + line.floors[c] + narrowing * std::abs(wanted);
      if (line.output <= kV) result.error = std::max(result.error, distance(row[c], wanted));
      if (error > ratio * tolerance) ratio = error / tolerance;
      if (error <= tolerance || !result.violation.empty()) continue;
      std::ostringstream text;
      text.precision(17);
      text << wanted << " within " << tolerance;
      result.violation = describe(line.output, line.index(c), row[c], text.str());
    }
  }
  for (std::size_t i = 0; i < kOutputs.size(); ++i) {
    if (attention.*kOutputs.at(i).array)
      result.margins.push_back({std::string(kOutputs.at(i).name) + " largest error", ratios.at(i)});
  }
  return result;
}

void check_statistics(const Attention& attention, const std::vector<Line>& exact,
                      Accuracy& result) {
  Values found;
  for (std::size_t output = 0; output < kOutputs.size(); ++output) {
    const Array& array = attention.*kOutputs.at(output).array;
    ErrorStatistics statistics(array.type());
    for (const Line& line : exact) {
      if (line.output != output) continue;
      found.resize(line.sums.size());
      array.get_row(line.index(0), found);
      statistics.add_row(found, line.sums, line.noise);
    }
    statistics.judge(kOutputs.at(output).name, result);
  }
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

}  // namespace

Accuracy check_gradients(const Attention& attention, double budget, Baseline baseline) {
  const Sample sample = choose_sample(attention.spec, budget);
  const std::vector<Line> exact = BackwardPass(attention, sample, TW_FLOAT64).lines;
  Accuracy result = check_elements(attention, exact, {});
  if (attention.spec.type != TW_FLOAT64 &&
      (baseline == Baseline::kAlways || !result.violation.empty())) {
    result = check_elements(attention, exact, baseline_errors(attention, sample, exact));
  }
  if (result.violation.empty()) result.violation = find_non_finite(attention);
  if (has_random_operands(attention)) check_statistics(attention, exact, result);
  return result;
}

void write_exact_gradients(Attention& attention) {
  for (const Line& line : BackwardPass(attention, {}, TW_FLOAT64).lines) {
    for (std::size_t c = 0; c < line.sums.size(); ++c)
      (attention.*kOutputs.at(line.output).array).set(line.index(c), line.sums[c]);
  }
}

}  // namespace support
