// A key mask, such as a padding mask, mostly hides a run of keys at one end. A small launch finds
// those runs, and the main kernel then treats them as it treats lengths: it skips their tiles, and
// reads the mask only where that hides keys among the kept ones.
#pragma once

#include <cstddef>

#include "core/scores.hpp"
#include "plan/kernel.hpp"

namespace tw::cuda {

struct alignas(16) KeptKeys {
  Interval hull;   // From the first kept key to the last.
  Interval holes;  // Within that, from the first hidden key to the last.
};

// The KeptKeys of each sequence, in the workspace.
class KeptKeysTable {
 public:
  KeptKeysTable(const Problem& problem, void* memory)
      : has_mask_(problem.has_key_mask()),
        entries_(is_needed(problem) ? static_cast<KeptKeys*>(memory) : nullptr) {}

  // With few keys there is less to skip than a launch costs. But in the forward pass the hull moves
  // the key tiles, and under batch_invariant a sequence's bits may not depend on the capacity.
  static bool is_needed(const Problem& problem) {
    constexpr int kFewKeys = 256;
    return problem.has_key_mask() && !problem.lacks_workspace &&
           (problem.keys > kFewKeys || (problem.batch_invariant && problem.pass == Pass::kForward));
  }

  static std::size_t bytes(const Problem& problem) {
    return is_needed(problem) ? problem.batch * sizeof(KeptKeys) : 0;
  }

  [[nodiscard]] TW_INLINE KeptKeys* entries() const { return entries_; }

  // Narrows a sequence's keys to the hull, and returns the keys for which the mask must be read.
  [[nodiscard]] TW_INLINE Interval trim(Sequence& sequence, int batch) const {
    if (entries_ == nullptr) return {0, has_mask_ ? kMaxLength : 0};
    const KeptKeys kept = entries_[batch];
    sequence.keys = sequence.keys.within(kept.hull);
    return kept.holes;
  }

 private:
  bool has_mask_;
  KeptKeys* entries_;
};

// The problem as a kernel with kKeyMasks is given it.
inline TypedProblem<float> with_key_mask_apart(const Problem& problem) {
  TypedProblem<float> typed(problem);
  if (problem.has_key_mask()) typed.scales.modifiers &= ~kMaskModifier;
  return typed;
}

// It fills the table, which must start its kernel's slice of the workspace.
extern const Stage kFindKeptKeys;

}  // namespace tw::cuda
