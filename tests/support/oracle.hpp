// The reference, straight from docs/semantics.md, and the accuracy rule. It shares no code with
// the library.
#pragma once

#include <string>
#include <vector>

#include "support/attention.hpp"

namespace support {

// How close a check came to failing, which it does at a ratio above 1.
struct Margin {
  std::string check;
  double ratio;  // Of the error to its limit.
};

struct Accuracy {
  double error = 0;           // The largest in out.
  double baseline_error = 0;  // The same for unfused attention in the input type.
  std::int64_t rows = 0;      // How many were checked.
  std::string violation;      // The first breach of the rule, or empty.
  std::vector<Margin> margins;
};

// Results that meet the floor alone pass without the baseline, which costs more than the oracle.
enum class Baseline : std::uint8_t { kIfNeeded, kAlways };

// Checks out and lse: every row if that takes at most `budget` multiply-adds, and otherwise the
// corners and a seeded sample. Each element must meet its worst-case bound. If the operands are
// random, out must also pass the RMS and bias checks of statistics.hpp.
Accuracy check_accuracy(const Attention& attention, double budget = 2e7,
                        Baseline baseline = Baseline::kAlways);

// The same for the gradients, which must be finite. `error` is the largest in d_q, d_k and d_v.
// With d_bias, everything is checked whatever the budget.
Accuracy check_gradients(const Attention& attention, double budget = 1e7,
                         Baseline baseline = Baseline::kIfNeeded);

// The oracle's own results, rounded to the outputs' types. The second needs the first.
void write_exact_outputs(Attention& attention);
void write_exact_gradients(Attention& attention);

}  // namespace support
