#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <sstream>
#include <utility>

#include "support/reference.hpp"

namespace support {
namespace {

using namespace reference;

// The capitals are those of docs/semantics.md.
struct Row {
  Values out;
  double lse = -HUGE_VAL;
  double value_terms = 0;  // M: the largest, over columns, of the sum of |weight * v|.
  double score_terms = 0;  // T: the largest, over keys that count, of the sum of |logit's terms|.
  double faint_terms = 0;  // F: like M, with no weight above 2^-16 of the largest.
  Noise noise;
};

// Attention, one row at a time. Consecutive rows of a KV head share its converted keys and values.
class ForwardPass {
 public:
  ForwardPass(const Attention& attention, tw_dtype type) : a_(attention), type_(type) {}

  Row operator()(RowId id) {
    load(id);
    const std::vector<int> listed = a_.listed_keys(id.batch, id.head, id.row);
    scores_.compute(id, q_[0], k_, spec_.top_k ? listed : all_keys_);
    const std::vector<Logit>& logits = scores_.logits;
    const double sink = a_.sinks ? a_.sinks.get({0, 0, 0, id.head}) : -HUGE_VAL;
    if (logits.empty()) return {.out = Values(spec_.value_size), .lse = sink};

    double top_key = -HUGE_VAL;
    for (const Logit& logit : logits) top_key = std::max(top_key, logit.value);
    const double top = std::max(sink, top_key);
    terms_.resize(logits.size());
    for (std::size_t i = 0; i < logits.size(); ++i)
      terms_[i] = {scores_.keys[i], std::exp(logits[i].value - top)};
    ScalarSum denominator(type_);
    denominator.add(std::exp(sink - top));
    for (const Term& term : terms_) denominator.add(term.factor);
    const double total = denominator.value();

    Row row{.lse = top + std::log(total)};
    for (std::size_t i = 0; i < logits.size(); ++i) {
      terms_[i].factor = rounded(terms_[i].factor / total);
      if (terms_[i].factor > 1e-9)
        row.score_terms = std::max(row.score_terms, logits[i].magnitudes);
    }
    const double largest_weight = std::exp(top_key - top) / total;
    apply_dropout_and_add_noise(id, largest_weight, row);
    WeightedSum sum = weighted_sum(v_, terms_, type_);
    for (double& value : sum.values) value = rounded(value);
    row.out = std::move(sum.values);
    row.value_terms = std::ranges::max(sum.magnitudes);
    if (spec_.type == TW_FLOAT8_E4M3) {
      const double faint = 0x1p-16 * largest_weight / (1 - spec_.dropout);
      for (Term& term : terms_) term.size = std::min(term.size, faint);
      row.faint_terms = std::ranges::max(weighted_sum(v_, terms_, TW_FLOAT64).magnitudes);
    }
    return row;
  }

 private:
  [[nodiscard]] double rounded(double x) const { return rounded_to(type_, x); }

  void load(RowId id) {
    const int b = id.batch;
    const int kv_head = id.head / (spec_.heads / spec_.kv_heads);
    if (std::exchange(loaded_, {b, kv_head}) != std::pair{b, kv_head}) {
      const Rows keys{spec_.key_rows(b).first, spec_.kv_length(b)};
      k_.clear();
      v_.clear();
      k_.append(a_.k, b, kv_head, keys, scale_of(a_.k_scale, b, kv_head));
      v_.append(a_.v, b, kv_head, keys, scale_of(a_.v_scale, b, kv_head));
      all_keys_.resize(keys.count);
      std::iota(all_keys_.begin(), all_keys_.end(), 0);
    }
    q_.clear();
    q_.append(a_.q, b, id.head, {static_cast<int>(element_of(spec_, id)[1]), 1},
              scale_of(a_.q_scale, b, kv_head));
  }

  void apply_dropout_and_add_noise(RowId id, double largest_weight, Row& row) {
    const double spread = scores_.spread;
    const double arithmetic =
        4 * errors_.accumulator_epsilon * WeightErrors::exponent_terms(row.score_terms, row.lse) +
        2 * errors_.of_dot(spec_.head_size, row.score_terms) +
        errors_.of_accumulation(static_cast<double>(terms_.size()), spread);
    // A kernel scales the largest weight to 1 or more (64 in fp8), and the faintest underflow.
    const double underflow = largest_weight / (1 - spec_.dropout) *
                             (spec_.type == TW_FLOAT8_E4M3 ? 0x1p-16 : spec_.underflow());
    const Noise underflow_noise{square(underflow)};
    Noise noise;
    for (std::size_t i = 0; i < terms_.size(); ++i) {
      Term& term = terms_[i];
      const Noise relative = errors_.noise(scores_.logits[i], term.factor, spread, arithmetic, 1);
      if (spec_.dropout != 0)
        term.factor = is_kept(spec_, id, term.row) ? rounded(term.factor / (1 - spec_.dropout)) : 0;
      term.size = term.factor;
      noise += (relative * square(term.factor) + underflow_noise) * v_.squared_norm(term.row);
    }
    row.noise = noise;
  }

  const Attention& a_;
  const Case& spec_ = a_.spec;
  tw_dtype type_;
  WeightErrors errors_{a_};
  std::pair<int, int> loaded_{-1, -1};
  Matrix q_{spec_.head_size}, k_{spec_.head_size}, v_{spec_.value_size};
  std::vector<int> all_keys_;
  Logits scores_{a_, type_};
  std::vector<Term> terms_;
};

std::vector<Row> attend(const Attention& attention, const std::vector<RowId>& ids, tw_dtype type) {
  ForwardPass pass(attention, type);
  std::vector<Row> rows;
  rows.reserve(ids.size());
  for (const RowId id : ids) rows.push_back(pass(id));
  return rows;
}

// What fp8 products add to the errors that are allowed.
struct Fp8Allowance {
  double out = 0;
  double lse = 0;

  Fp8Allowance(const Case& spec, const Row& row) {
    if (spec.type != TW_FLOAT8_E4M3) return;
    lse = std::ceil(spec.head_size / 32.0) * row.score_terms / 240;
    out = std::exp(2 * lse) * (1.16 * row.value_terms + row.faint_terms) - row.value_terms;
  }
};

std::vector<RowId> choose_rows(const Case& spec, double budget) {
  std::int64_t all = 0;
  for (int b = 0; b < spec.batch; ++b) all += std::int64_t{spec.heads} * spec.query_rows(b).count;
  const double row_cost = (spec.keys + 1.0) * (spec.head_size + spec.value_size);
  const double affordable = std::max(budget / row_cost, 8.0);
  std::vector<RowId> rows;
  if (static_cast<double>(all) <= affordable) {
    for (RowId id{}; id.batch < spec.batch; ++id.batch) {
      for (id.head = 0; id.head < spec.heads; ++id.head) {
        for (id.row = 0; id.row < spec.query_rows(id.batch).count; ++id.row) rows.push_back(id);
      }
    }
    return rows;
  }
  // Converting a head's keys to fp64 costs as much as several rows, so rows are drawn in eights.
  std::mt19937 random(spec.seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int draw = 0; std::ssize(rows) < static_cast<std::int64_t>(affordable); ++draw) {
    const int batch = draw == 0 ? spec.batch - 1 : below(spec.batch);
    const int head = draw == 0 ? spec.heads - 1 : below(spec.heads);
    const int count = spec.query_rows(batch).count;
    if (count == 0) continue;
    if (draw < 2) rows.insert(rows.end(), {{batch, head, 0}, {batch, head, count - 1}});
    for (int i = 0; i < 8; ++i) rows.push_back({batch, head, below(count)});
  }
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

// Holds each element to its worst-case bound. With no baselines, the floor alone applies.
Accuracy check_elements(const Attention& attention, const std::vector<RowId>& ids,
                        const std::vector<Row>& expected, const std::vector<Row>& baselines) {
  const Case& spec = attention.spec;
  Accuracy result{.rows = std::ssize(ids)};
  double baseline_lse_error = 0;
  for (std::size_t i = 0; i < baselines.size(); ++i) {
    baseline_lse_error = std::max(baseline_lse_error, distance(baselines[i].lse, expected[i].lse));
    for (int c = 0; c < spec.value_size; ++c) {
      result.baseline_error =
          std::max(result.baseline_error, distance(baselines[i].out[c], expected[i].out[c]));
    }
  }

  const auto allowance = [](double baseline) { return std::isfinite(baseline) ? 2 * baseline : 0; };
  const WeightErrors errors(attention);
  const double epsilon = std::max(epsilon_of(spec.wide_type()), epsilon_of(attention.out.type()));
  Margin out_margin{"out largest error"};
  Margin lse_margin{"lse largest error"};
  const auto compare = [&](const char* what, RowId id, double value, double wanted,
                           double tolerance, Margin& margin) {
    const double error = distance(value, wanted);
    if (error > margin.ratio * tolerance) margin.ratio = error / tolerance;
    if (error != 0 && !(error <= tolerance) && result.violation.empty()) {
      std::ostringstream text;
      text.precision(17);
      text << what << " at batch " << id.batch << ", head " << id.head << ", row " << id.row
           << " is " << value << "; expected " << wanted << " within " << tolerance;
      result.violation = text.str();
    }
    return error;
  };
  Values found(spec.value_size);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const RowId id = ids[i];
    const Row& row = expected[i];
    const double exponent_error =
        errors.accumulator_epsilon * WeightErrors::exponent_terms(row.score_terms, row.lse);
    const double dot_error = errors.of_dot(spec.head_size, row.score_terms);
    const double floor = (epsilon + exponent_error + 2 * dot_error) * row.value_terms;
    const Fp8Allowance fp8(spec, row);
    // An empty row must be exactly 0.
    const double tolerance = row.value_terms == 0 ? 0
                                                  : allowance(result.baseline_error) + floor +
                                                        fp8.out + smallest_of(attention.out.type());
    attention.out.get_row(element_of(spec, id), found);
    for (int c = 0; c < spec.value_size; ++c) {
      result.error =
          std::max(result.error, compare("out", id, found[c], row.out[c], tolerance, out_margin));
    }
    // The LSE never passes through a 16-bit type, so it is held to the accumulator's precision,
    // which shows one wrong key among thousands. A GPU's tanh has only the baseline's.
    const double lse_tolerance = 4 * exponent_error + dot_error + fp8.lse +
                                 (spec.softcap != 0 ? allowance(baseline_lse_error) : 0);
    compare("lse", id, attention.lse.get(entry_of(spec, id)), row.lse, lse_tolerance, lse_margin);
  }
  result.margins = {out_margin, lse_margin};
  return result;
}

void check_statistics(const Attention& attention, const std::vector<RowId>& ids,
                      const std::vector<Row>& expected, Accuracy& result) {
  ErrorStatistics statistics(attention.out.type());
  Values found(attention.spec.value_size);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    attention.out.get_row(element_of(attention.spec, ids[i]), found);
    statistics.add_row(found, expected[i].out, expected[i].noise);
  }
  statistics.judge("out", result);
}

}  // namespace

void write_exact_outputs(Attention& attention) {
  const Case& spec = attention.spec;
  ForwardPass pass(attention, TW_FLOAT64);
  for (const RowId id : choose_rows(spec, HUGE_VAL)) {
    const Row row = pass(id);
    for (int c = 0; c < spec.value_size; ++c)
      attention.out.set(element_of(spec, id, c), row.out[c]);
    attention.lse.set(entry_of(spec, id), row.lse);
  }
}

Accuracy check_accuracy(const Attention& attention, double budget, Baseline baseline) {
  const Case& spec = attention.spec;
  const std::vector<RowId> ids = choose_rows(spec, budget);
  const std::vector<Row> expected = attend(attention, ids, TW_FLOAT64);
  Accuracy result = check_elements(attention, ids, expected, {});
  if (spec.type != TW_FLOAT64 && (baseline == Baseline::kAlways || !result.violation.empty()))
    result = check_elements(attention, ids, expected, attend(attention, ids, spec.wide_type()));
  if (has_random_operands(attention)) check_statistics(attention, ids, expected, result);
  return result;
}

}  // namespace support
