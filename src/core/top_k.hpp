// Top-k attention: each query token has a list of the keys that it may see. A kernel walks the
// slots of that list as it would a sequence's keys, so its tile must hold the heads of one token
// alone.
#pragma once

#include "core/fragment.hpp"
#include "core/sequence.hpp"

namespace tw {

// What a kernel walks: the sequence's keys, or under top-k the slots of a list, all within sight.
TW_INLINE Sequence walked_sequence(const Problem& problem, int batch) {
  Sequence sequence = Sequence::of(problem, batch);
  if (TW_RARELY(problem.top_k)) {
    sequence.keys = {0, sequence.keys.empty() ? 0 : problem.top_k.slots};
    sequence.window = {-kMaxLength, kMaxLength};
  }
  return sequence;
}

// One token's list. A default one stands for a call with no lists.
class KeyList {
 public:
  static constexpr int kNone = -1;

  KeyList() = default;

  TW_INLINE KeyList(const Problem& problem, int batch, int kv_head, int token) {
    if (!problem.top_k) return;
    const Sequence sequence = Sequence::of(problem, batch);
    const View& indices = problem.top_k.indices;
    entries_ = indices.at<const int>(batch, kv_head, sequence.query_rows.begin + token);
    stride_ = indices.column_stride;
    if (token < sequence.queries) visible_ = sequence.keys_seen_by(token);
  }

  TW_INLINE explicit operator bool() const { return entries_ != nullptr; }

  [[nodiscard]] TW_INLINE const int* entry(int slot) const { return entries_ + slot * stride_; }

  // Whether lengths, causality and the window let the token see an entry's key. So no index can
  // lead outside the cache.
  [[nodiscard]] TW_INLINE bool sees(int key) const {
    return key >= visible_.begin && key < visible_.end;
  }

  [[nodiscard]] TW_INLINE int key_at(int slot) const {
    const int key = *entry(slot);
    return sees(key) ? key : kNone;
  }

  // Hides the scores of those of `slots` that hold no key. The fragment starts at `first_slot`.
  template <class Scores>
  TW_INLINE void mask(Scores& scores, int first_slot, Interval slots) const {
    for_each_element(scores, [&](auto& score, int, int c) TW_LAMBDA {
      const int slot = first_slot + Scores::column_offset(c);
      if (slots.contains({slot, slot + 1}) && key_at(slot) == kNone)
        score = -kInfinity<typename Scores::Real>;
    });
  }

 private:
  const int* entries_ = nullptr;
  std::int64_t stride_ = 0;
  Interval visible_;
};

}  // namespace tw
