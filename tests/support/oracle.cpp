#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <random>
#include <sstream>
#include <thread>

#include "support/reference.hpp"

namespace support {
namespace {

using namespace reference;

struct Row {
  Values out;
  double lse = -HUGE_VAL;
  double value_terms = 0;  // The largest, over columns, of the sum of |weight * v|.
  double score_terms = 0;  // The largest, over keys that count, of the sum of |terms of the logit|.
  double faint_terms = 0;  // Like value_terms, with no weight above 2^-16 of the largest.
};

// What a thread keeps from row to row.
struct Scratch {
  Matrix q, k, v;
  std::vector<Logit> logits;
  Values exponentials, magnitudes;
};

template <class Sum>
Row attend(const Attention& a, RowId id, Scratch& scratch, tw_dtype type) {
  const Case& spec = a.spec;
  const auto rounded = [type](Sum x) { return rounded_to(type, static_cast<double>(x)); };
  auto& [q, k, v, logits, exponentials, magnitudes] = scratch;
  const Logits<Sum> scores(a, id, q[0], type);
  logits.clear();
  for (int key = 0, keys = spec.key_rows(id.batch).count; key < keys; ++key) {
    if (const auto logit = scores.of(key, k[key])) logits.push_back(*logit);
  }

  Row row{.out = Values(spec.value_size),
          .lse = a.sinks ? a.sinks.get({0, 0, 0, id.head}) : -HUGE_VAL};
  if (logits.empty()) return row;
  double top_key = -HUGE_VAL;
  for (const Logit& logit : logits) top_key = std::max(top_key, logit.value);
  const double top = std::max(row.lse, top_key);
  Sum total = std::exp(row.lse - top);
  exponentials.resize(logits.back().key + 1);
  for (const Logit& logit : logits) total += exponentials[logit.key] = std::exp(logit.value - top);
  row.lse = top + std::log(static_cast<double>(total));

  std::vector<Sum> sums(spec.value_size);
  magnitudes.assign(spec.value_size, 0);
  Values faint_magnitudes(spec.type == TW_FLOAT8_E4M3 ? spec.value_size : 0);
  const auto faint = static_cast<double>(0x1p-16 * std::exp(top_key - top) / total);
  for (const Logit& logit : logits) {
    double weight = rounded(exponentials[logit.key] / total);
    if (weight > 1e-9) row.score_terms = std::max(row.score_terms, logit.terms);
    if (spec.dropout != 0)
      weight = is_kept(spec, id, logit.key) ? rounded(weight / (1 - spec.dropout)) : 0;
    add_multiple(sums.data(), weight, magnitudes.data(), weight, v[logit.key]);
    for (std::size_t c = 0; c < faint_magnitudes.size(); ++c)
      faint_magnitudes[c] +=
          std::min(weight, faint / (1 - spec.dropout)) * std::abs(v[logit.key][c]);
  }
  std::ranges::transform(sums, row.out.begin(), rounded);
  row.value_terms = std::ranges::max(magnitudes);
  for (const double sum : faint_magnitudes) row.faint_terms = std::max(row.faint_terms, sum);
  return row;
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
  // Decoding a head costs as much as several rows, so rows are drawn eight to a head.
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
  return rows;
}

// Calls visit(i, scratch) for i from `begin` to `end`, with that row's operands in the scratch.
// Neighbouring rows of a head share its keys and values.
template <class Visit>
void visit_rows(const Attention& a, const std::vector<RowId>& ids, std::size_t begin,
                std::size_t end, Visit visit) {
  const Case& spec = a.spec;
  Scratch scratch;
  std::pair<int, int> decoded{-1, -1};
  for (std::size_t i = begin; i < end; ++i) {
    const RowId id = ids[i];
    if (const std::pair head{id.batch, id.head / (spec.heads / spec.kv_heads)}; head != decoded) {
      decoded = head;
      scratch.k.load(a.k, id.batch, head.second, spec.key_rows(id.batch), spec.head_size,
                     scale_of(a.k_scale, id.batch, head.second));
      scratch.v.load(a.v, id.batch, head.second, spec.key_rows(id.batch), spec.value_size,
                     scale_of(a.v_scale, id.batch, head.second));
    }
    scratch.q.load(a.q, id.batch, id.head, {static_cast<int>(element_of(spec, id)[1]), 1},
                   spec.head_size, scale_of(a.q_scale, id.batch, decoded.second));
    visit(i, scratch);
  }
}

// The same for every row, on several cores.
template <class Visit>
void for_each_row(const Attention& a, const std::vector<RowId>& ids, Visit visit) {
  static const std::size_t most = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
  const std::size_t share = std::max<std::size_t>((ids.size() + most - 1) / most, 16);
  std::vector<std::future<void>> others;
  for (std::size_t begin = share; begin < ids.size(); begin += share) {
    others.push_back(std::async(std::launch::async, [&, begin] {
      visit_rows(a, ids, begin, std::min(begin + share, ids.size()), visit);
    }));
  }
  visit_rows(a, ids, 0, std::min(share, ids.size()), visit);
  for (std::future<void>& other : others) other.get();
}

template <class Sum>
std::vector<Row> attend_rows(const Attention& a, const std::vector<RowId>& ids, tw_dtype type) {
  std::vector<Row> rows(ids.size());
  for_each_row(a, ids, [&](std::size_t i, Scratch& scratch) {
    rows[i] = attend<Sum>(a, ids[i], scratch, type);
  });
  return rows;
}

// With no baselines, the floor alone applies.
Accuracy judge(const Attention& attention, const std::vector<RowId>& ids,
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
  const double accumulator_epsilon = epsilon_of(attention.lse.type());
  const double epsilon = std::max(epsilon_of(spec.wide_type()), epsilon_of(attention.out.type()));
  const auto compare = [&](const char* what, RowId id, double value, double wanted,
                           double tolerance) {
    const double error = distance(value, wanted);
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
    // A weight is exp(logit - lse), so the rounding of that sum is its relative error.
    const double exponent_terms =
        1 + row.score_terms + (std::isfinite(row.lse) ? std::abs(row.lse) : 0);
    const double floor = (epsilon + accumulator_epsilon * exponent_terms) * row.value_terms;
    const Fp8Allowance fp8(spec, row);
    // An empty row must be exactly 0.
    const double tolerance = row.value_terms == 0 ? 0
                                                  : allowance(result.baseline_error) + floor +
                                                        fp8.out + smallest_of(attention.out.type());
    attention.out.get_row(element_of(spec, id), found);
    for (int c = 0; c < spec.value_size; ++c)
      result.error = std::max(result.error, compare("out", id, found[c], row.out[c], tolerance));
    // The LSE never passes through a 16-bit type, so it is held to the accumulator's precision,
    // which shows one wrong key among thousands. A GPU's tanh has only the baseline's.
    const double lse_tolerance = 4 * accumulator_epsilon * exponent_terms + fp8.lse +
                                 (spec.softcap != 0 ? allowance(baseline_lse_error) : 0);
    compare("lse", id, attention.lse.get(entry_of(spec, id)), row.lse, lse_tolerance);
  }
  return result;
}

}  // namespace

void write_exact_outputs(Attention& attention) {
  const Case& spec = attention.spec;
  const std::vector<RowId> ids = choose_rows(spec, HUGE_VAL);
  const std::vector<Row> rows = attend_rows<double>(attention, ids, TW_FLOAT64);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    for (int c = 0; c < spec.value_size; ++c)
      attention.out.set(element_of(spec, ids[i], c), rows[i].out[c]);
    attention.lse.set(entry_of(spec, ids[i]), rows[i].lse);
  }
}

Accuracy check_accuracy(const Attention& attention, double budget, Baseline baseline) {
  const Case& spec = attention.spec;
  const std::vector<RowId> ids = choose_rows(spec, budget);
  if (spec.type == TW_FLOAT64)
    return judge(attention, ids, attend_rows<long double>(attention, ids, TW_FLOAT64), {});
  const std::vector<Row> expected = attend_rows<double>(attention, ids, TW_FLOAT64);
  if (baseline == Baseline::kIfNeeded) {
    Accuracy result = judge(attention, ids, expected, {});
    if (result.violation.empty()) return result;
  }
  return judge(attention, ids, expected, attend_rows<float>(attention, ids, spec.wide_type()));
}

}  // namespace support
