#include "plan/assumed.hpp"

#include <cmath>

#include "plan/routing.hpp"

namespace tw {
namespace {

// Fitted to the serving and training sweeps.
constexpr double kUsualOccupancy = 0.34;  // Of a cache's capacity, if lengths differ.
constexpr double kUsualLength = 0.43;     // Of a padded sequence, as a part of the longest.

}  // namespace

std::array<AssumedSequences, 2> assumed_sequences(const Problem& problem) {
  const Packing& packing = problem.packed_queries;
  const int others = problem.batch - 1;
  const int longest = larger(problem.queries, 1);
  int queries = problem.queries;
  if (problem.q_lengths) queries = static_cast<int>(std::ceil(kUsualLength * queries));
  if (packing.starts && others > 0)
    queries = clamped(ceil_div(packing.rows - problem.queries, others), 1, longest);

  const double keys = likely_keys(problem);
  double usual = keys;
  if (reads_cache(problem)) {
    if (problem.kv_lengths) usual = larger(kUsualOccupancy * keys, 1.0 * queries);
  } else if (problem.packed_keys.starts) {
    usual = keys * queries / longest;
  } else if (problem.kv_lengths) {
    usual = kUsualLength * keys;
  }
  return {{{1, problem.queries, keys, true},
           {others, queries, usual, queries == problem.queries && usual == keys}}};
}

}  // namespace tw
