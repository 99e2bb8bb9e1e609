// From q.k to the logit that softmax sees: scale, softcap, ALiBi, bias, mask, and the edges of the
// visible interval. A hidden key's logit is -inf by selection, never by addition, so that a NaN
// behind it disappears.
#pragma once

#include <cstdint>

#include "core/fragment.hpp"
#include "core/sequence.hpp"

namespace tw {

// Calls combine(score, entry) with each score's entry of a (B, H, Sq, Sk) tensor. Where the tile
// overhangs the tensor, the nearest entry stands in; those scores are hidden afterwards.
template <class Entry, class Scores, class Combine>
TW_INLINE void combine_with(Scores& scores, const View& tensor, const Problem& problem, Corner at,
                            Combine combine) {
  PerRow<Scores, const Entry*> rows;
  for_each_row<Scores>([&](int r) TW_LAMBDA {
    const int row = smaller(at.row + Scores::row_offset(r), problem.queries - 1);
    rows[r] = tensor.at<const Entry>(at.batch, at.head, row);
  });
  const bool overhangs = at.key + Scores::column_offset(scores.columns() - 1) >= problem.keys;
  if (Scores::any(overhangs) || tensor.column_stride != 1) {
    for_each_element(scores, [&](auto& score, int r, int c) TW_LAMBDA {
      const int key = smaller(at.key + Scores::column_offset(c), problem.keys - 1);
      combine(score, rows[r][key * tensor.column_stride]);
    });
  } else if (tensor.row_stride == 0) {  // As a padding mask has: one load serves every row.
    const Entry* entries = rows[0] + at.key;
    for_each_element(scores, [&](auto& score, int, int c)
                                 TW_LAMBDA { combine(score, entries[Scores::column_offset(c)]); });
  } else {
    for_each_element(scores, [&](auto& score, int r, int c) TW_LAMBDA {
      combine(score, (rows[r] + at.key)[Scores::column_offset(c)]);
    });
  }
}

template <class Entry, class Scores>
TW_INLINE void add_bias(Scores& scores, const Problem& problem, Corner at) {
  using Real = typename Scores::Real;
  combine_with<Entry>(scores, problem.bias, problem, at, [](Real& score, Entry entry) TW_LAMBDA {
    const auto bias = Scores::Math::widen(entry);
    score = bias <= kLowestOf<Entry> ? -kInfinity<Real> : score + static_cast<Real>(bias);
  });
}

// The problem's scalars in a kernel's arithmetic type, converted once on the host.
template <class Real>
struct ScoreScales {
  Real inner = 1;  // Multiplies q.k.
  Real cap = 0;    // If not 0, multiplies the tanh of that.

  ScoreScales() = default;
  explicit ScoreScales(const Problem& problem)
      : inner(static_cast<Real>(problem.scale / (problem.softcap == 0 ? 1 : problem.softcap))),
        cap(static_cast<Real>(problem.softcap)) {}
};

// Turns q.k into logits. Element is q's type, which a bias has unless it is float.
template <class Element, class Scores>
TW_INLINE void modify_scores(Scores& scores, const Problem& problem,
                             ScoreScales<typename Scores::Real> scales, int q_offset, Corner at) {
  using Real = typename Scores::Real;
  if (scales.cap != 0) {
    for_each_element(scores, [&](Real& score, int, int) TW_LAMBDA {
      score = scales.cap * Scores::Math::tanh(score * scales.inner);
    });
  } else {
    for_each_element(scores, [&](Real& score, int, int) TW_LAMBDA { score *= scales.inner; });
  }
  if (problem.alibi_slopes) {
    const Real slope = *problem.alibi_slopes.at<const float>(at.batch, at.head);
    const auto ahead = static_cast<Real>(std::int64_t{q_offset} + at.row - at.key);
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      const auto skew = static_cast<Real>(Scores::row_offset(r) - Scores::column_offset(c));
      score -= slope * Scores::Math::abs(ahead + skew);
    });
  }
  if (problem.bias_type == DType::kFloat32) {
    add_bias<float>(scores, problem, at);
  } else if (problem.bias) {
    add_bias<Element>(scores, problem, at);
  }
  if (problem.mask) {
    combine_with<std::uint8_t>(scores, problem.mask, problem, at,
                               [](Real& score, std::uint8_t keep)
                                   TW_LAMBDA { score = keep != 0 ? score : -kInfinity<Real>; });
  }
}

// Hides each row's invisible keys. `tile` is the keys of the whole tile and `unmasked` is
// Sequence::keys_seen_by_all, so most tiles pass both tests and cost nothing.
template <class Scores>
TW_INLINE void hide_unseen(Scores& scores, const Sequence& sequence, Interval tile,
                           Interval unmasked, Corner at) {
  using Real = typename Scores::Real;
  PerRow<Scores, int> edge;
  if (TW_RARELY(tile.end > unmasked.end)) {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      edge[r] = sequence.from(at.row, at.key).keys_seen_by(Scores::row_offset(r)).end;
    });
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      score = Scores::column_offset(c) < edge[r] ? score : -kInfinity<Real>;
    });
  }
  if (TW_RARELY(tile.begin < unmasked.begin)) {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      edge[r] = sequence.from(at.row, at.key).keys_seen_by(Scores::row_offset(r)).begin;
    });
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      score = Scores::column_offset(c) >= edge[r] ? score : -kInfinity<Real>;
    });
  }
}

}  // namespace tw
