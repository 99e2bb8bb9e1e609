// The reference, straight from docs/semantics.md, and the accuracy rule. It shares no code with
// the library.
#pragma once

#include <string>

#include "support/attention.hpp"

namespace support {

struct Accuracy {
  double error = 0;           // The largest in out.
  double baseline_error = 0;  // The same for unfused attention in the input type.
  std::int64_t rows = 0;      // How many were checked.
  std::string violation;      // The first breach of the rule, or empty.
};

// Checks out and lse: every row if that takes at most `budget` multiply-adds, and otherwise the
// corners and a seeded sample.
Accuracy check_accuracy(const Attention& attention, double budget = 2e7);

}  // namespace support
