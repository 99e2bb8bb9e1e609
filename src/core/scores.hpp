// From q.k to the logit that softmax sees: scale, softcap, ALiBi, bias, mask, and the edges of the
// visible interval. A hidden key's logit is -inf by selection, never by addition, so that a NaN
// behind it disappears.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/fragment.hpp"
#include "core/key_tiles.hpp"
#include "core/modifiers.hpp"

namespace tw {

// Entries that one load fetches.
template <class Entry, int kCount>
struct alignas(kCount * sizeof(Entry)) EntryRun {
  static constexpr int kLength = kCount;
  Entry entries[kCount];

  TW_INLINE static EntryRun load(const Entry* first) {
    if constexpr (kCount == 1) {
      return {*first};
    } else {
      using Bits = std::conditional_t<
          sizeof(EntryRun) == 2, std::uint16_t,
          std::conditional_t<sizeof(EntryRun) == 4, std::uint32_t, std::uint64_t>>;
      return bit_cast<EntryRun>(*reinterpret_cast<const Bits*>(first));
    }
  }
};

template <class Scores>
TW_INLINE constexpr int run_length() {
  return requires { Scores::kPairedColumns; } ? 2 : 1;
}

// Calls combine(score, entry) with each score's entry of a (B, H, Sq, Sk) tensor. Where the tile
// overhangs the tensor, the nearest entry stands in; those scores are masked afterwards.
template <class Entry, class Scores, class Combine>
TW_INLINE void combine_with(Scores& scores, const View& tensor, const Problem& problem,
                            TileCoord at, Combine combine) {
  if constexpr (requires { Scores::kTransposed; }) {
    // Such a fragment has many rows, whose addresses would not fit its registers.
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      const int row = smaller(at.row + Scores::row_offset(r), problem.queries - 1);
      const auto* entries = tensor.at<const Entry>(at.batch, at.head, row);
      TW_UNROLL
      for (int c = 0; c < scores.columns(); ++c) {
        const int key = smaller(at.key + Scores::column_offset(c), problem.keys - 1);
        combine(scores(r, c), entries[key * tensor.column_stride]);
      }
    });
    return;
  }
  PerRow<Scores, const Entry*> rows;
  for_each_row<Scores>([&](int r) TW_LAMBDA {
    const int row = smaller(at.row + Scores::row_offset(r), problem.queries - 1);
    rows[r] = tensor.at<const Entry>(at.batch, at.head, row);
  });
  using Run = EntryRun<Entry, run_length<Scores>()>;
  const bool overhangs = at.key + Scores::column_offset(scores.columns() - 1) >= problem.keys;
  const bool misaligned = (reinterpret_cast<std::uintptr_t>(rows[0] + at.key) % sizeof(Run) != 0) |
                          (tensor.row_stride % Run::kLength != 0);
  const auto combine_runs = [&](auto row_of) TW_LAMBDA {
    for_each_element(scores, [&](auto& score, int r, int c) TW_LAMBDA {
      const Entry* first = row_of(r) + at.key + Scores::column_offset(c - c % Run::kLength);
      combine(score, Run::load(first).entries[c % Run::kLength]);
    });
  };
  if (TW_RARELY(Scores::any(overhangs | misaligned | (tensor.column_stride != 1)))) {
    for_each_element(scores, [&](auto& score, int r, int c) TW_LAMBDA {
      const int key = smaller(at.key + Scores::column_offset(c), problem.keys - 1);
      combine(score, rows[r][key * tensor.column_stride]);
    });
  } else if (tensor.row_stride == 0) {  // As a padding mask has: one load serves every row.
    combine_runs([&](int) TW_LAMBDA { return rows[0]; });
  } else {
    combine_runs([&](int r) TW_LAMBDA { return rows[r]; });
  }
}

// The logit of a score, which is in units of `unit`, under one entry of a bias.
template <class Math, class Real, class Entry>
TW_INLINE Real biased(Real score, Real unit, Entry entry) {
  const auto bias = Math::widen(entry);
  return bias <= kLowestOf<Entry> ? -kInfinity<Real> : score * unit + static_cast<Real>(bias);
}

template <class Entry, class Scores>
TW_INLINE void add_bias(Scores& scores, const Problem& problem, typename Scores::Real unit,
                        TileCoord at) {
  using Real = typename Scores::Real;
  combine_with<Entry>(scores, problem.bias, problem, at,
                      [unit](Real& score, Entry entry)
                          TW_LAMBDA { score = biased<typename Scores::Math>(score, unit, entry); });
}

// Scaling costs an instruction for each score, unless it can be fused into the multiply-add before
// the exponential. So scores stay in units of the scale (or of the cap) for as long as they can,
// and this says how, in a kernel's arithmetic type. The host works it out once.
template <class Real>
struct ScoreScales {
  unsigned modifiers = 0;
  Real tanh_scale = 1;  // Under a softcap, q.k becomes tanh(tanh_scale * q.k).
  Real early = 1;       // A factor that cannot be deferred, being zero, negative or extreme.
  Real unit = 1;        // After those two, a logit is unit * score.
  Real per_unit = 1;    // 1 / unit
  Real softmax = 1;     // What softmax applies: unit, or 1 if adding a bias has applied that.

  ScoreScales() = default;
  explicit ScoreScales(const Problem& problem) {
    const bool capped = problem.softcap != 0;
    const double factor = capped ? problem.softcap : problem.scale;
    if (capped) tanh_scale = static_cast<Real>(problem.scale / problem.softcap);
    (Problem::can_defer(factor) ? unit : early) = static_cast<Real>(factor);
    per_unit = 1 / unit;
    softmax = problem.bias ? 1 : unit;
    modifiers = (capped ? kSoftcapModifier : 0) | (early != 1 ? kScaleModifier : 0) |
                (problem.alibi_slopes ? kAlibiModifier : 0) | (problem.bias ? kBiasModifier : 0) |
                (problem.mask ? kMaskModifier : 0) | (problem.tree_mask ? kTreeModifier : 0) |
                (problem.dropout.threshold != 0 ? kDropoutModifier : 0);
  }

  // The same for scores that must first be multiplied by `gain`, which may be any value.
  template <class Math>
  [[nodiscard]] TW_INLINE ScoreScales times(Real gain) const {
    ScoreScales result = *this;
    if (modifiers & kSoftcapModifier) {
      result.tanh_scale *= gain;
    } else if (Problem::can_defer(unit * gain)) {
      result.unit *= gain;
      result.per_unit = Math::reciprocal(result.unit);
      result.softmax = modifiers & kBiasModifier ? 1 : result.unit;
    } else {
      result.early *= gain;
      result.modifiers |= kScaleModifier;
    }
    return result;
  }

  // Given a constant, the compiler drops the code of the other modifiers.
  [[nodiscard]] TW_INLINE ScoreScales with_modifiers(unsigned known) const {
    ScoreScales result = *this;
    result.modifiers = known;
    return result;
  }
  [[nodiscard]] TW_INLINE ScoreScales within(ModifierSet compiled) const {
    return with_modifiers(compiled.narrow(modifiers));
  }
};

// A Problem, with its scalars converted on the host to a kernel's arithmetic type.
template <class Real>
struct TypedProblem : Problem {
  ScoreScales<Real> scales;
  Real dropout_gain = 1;
  Real typed_scale = 1;

  TypedProblem() = default;
  explicit TypedProblem(const Problem& problem)
      : Problem(problem),
        scales(problem),
        dropout_gain(static_cast<Real>(problem.dropout.gain)),
        typed_scale(static_cast<Real>(problem.scale)) {}
};

// Under a softcap, turns each q.k into its tanh, and calls also(tanh, r, c).
template <class Scores, class Also>
TW_INLINE void cap_scores(Scores& scores, const ScoreScales<typename Scores::Real>& scales,
                          Also also) {
  if (TW_RARELY(scales.modifiers & kSoftcapModifier)) {
    const auto tanh_scale = scales.tanh_scale;
    for_each_element(scores, [&](auto& score, int r, int c) TW_LAMBDA {
      score = Scores::Math::tanh(score * tanh_scale);
      also(score, r, c);
    });
  }
}

// The type of an output, or of a bias, that is not float32, when q has type Element.
template <class Element>
using OutputTypeOf = std::conditional_t<std::is_same_v<Element, Float8>, BFloat16, Element>;

// The draft tokens of speculative decoding are the keys from q_offset on, and each row sees those
// that its row of the tree mask keeps.
template <class Scores>
TW_INLINE void mask_by_tree(Scores& scores, const Problem& problem, int q_offset, TileCoord at) {
  using Real = typename Scores::Real;
  const int first = at.key - clamped(q_offset, -kMaxLength, 2 * kMaxLength);
  if (first + Scores::column_offset(scores.columns() - 1) < 0) return;
  const View& tree = problem.tree_mask;
  const int last = problem.queries - 1;
  for_each_row<Scores>([&](int r) TW_LAMBDA {
    const auto* entries =
        tree.at<const std::uint8_t>(at.batch, 0, smaller(at.row + Scores::row_offset(r), last));
    TW_UNROLL
    for (int begin = 0; begin < scores.columns(); begin += 32) {
      const int end = smaller(begin + 32, scores.columns());
      // This runs once in a job, when fetching unrolled code would take longer than the loop.
      unsigned hidden = 0;
      TW_KEEP_LOOP
      for (int c = end - 1; c >= begin && first + Scores::column_offset(c) >= 0; --c) {
        const int token = first + Scores::column_offset(c);
        if (token > last || entries[token * tree.column_stride] == 0) hidden |= 1U << (c - begin);
      }
      TW_UNROLL
      for (int c = begin; c < end; ++c)
        scores(r, c) = (hidden >> (c - begin) & 1) != 0 ? -kInfinity<Real> : scores(r, c);
    }
  });
}

// Follows cap_scores. Afterwards a logit is scales.softmax * score. Element is q's type.
template <class Element, class Scores>
TW_INLINE void modify_scores(Scores& scores, const TypedProblem<typename Scores::Real>& problem,
                             const ScoreScales<typename Scores::Real>& scales, int q_offset,
                             TileCoord at) {
  using Real = typename Scores::Real;
  if (TW_RARELY(scales.modifiers & kScaleModifier)) {
    const Real early = scales.early;
    for_each_element(scores, [&](Real& score, int, int) TW_LAMBDA { score *= early; });
  }
  if (TW_RARELY(scales.modifiers & kAlibiModifier)) {
    const Real slope =
        *problem.alibi_slopes.template at<const float>(at.batch, at.head) * scales.per_unit;
    const auto ahead = static_cast<Real>(std::int64_t{q_offset} + at.row - at.key);
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      const auto skew = static_cast<Real>(Scores::row_offset(r) - Scores::column_offset(c));
      score -= slope * Scores::Math::abs(ahead + skew);
    });
  }
  if (TW_RARELY(scales.modifiers & kBiasModifier)) {
    if (problem.bias_type == DType::kFloat32) {
      add_bias<float>(scores, problem, scales.unit, at);
    } else {
      add_bias<OutputTypeOf<Element>>(scores, problem, scales.unit, at);
    }
  }
  if (!TW_RARELY(scales.modifiers & (kMaskModifier | kTreeModifier))) return;
  if (scales.modifiers & kTreeModifier) mask_by_tree(scores, problem, q_offset, at);
  if (scales.modifiers & kMaskModifier) {
    combine_with<std::uint8_t>(scores, problem.mask, problem, at,
                               [](Real& score, std::uint8_t keep)
                                   TW_LAMBDA { score = keep != 0 ? score : -kInfinity<Real>; });
  }
}

// Sets the keys that a row does not see to -inf, by comparing each with the ends of the row's
// interval. Most tiles of a walk need neither comparison.
template <class Scores>
TW_INLINE void mask_by_row(Scores& scores, const Sequence& sequence, Tile tile, TileCoord at) {
  using Real = typename Scores::Real;
  PerRow<Scores, int> edge;
  if (TW_RARELY(tile.masks_end)) {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      edge[r] = sequence.from(at.row, at.key).keys_seen_by(Scores::row_offset(r)).end;
    });
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      score = Scores::column_offset(c) < edge[r] ? score : -kInfinity<Real>;
    });
  }
  if (TW_RARELY(tile.masks_begin)) {
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      edge[r] = sequence.from(at.row, at.key).keys_seen_by(Scores::row_offset(r)).begin;
    });
    for_each_element(scores, [&](Real& score, int r, int c) TW_LAMBDA {
      score = Scores::column_offset(c) >= edge[r] ? score : -kInfinity<Real>;
    });
  }
}

// The same by the interval of rows that sees each key, which is cheaper for a fragment that has few
// keys and many rows. It also masks the rows that are not in use.
template <class Scores>
TW_INLINE void mask_by_column(Scores& scores, const Sequence& sequence, TileCoord at) {
  using Real = typename Scores::Real;
  const Sequence local = sequence.from(at.row, at.key);
  TW_UNROLL
  for (int c = 0; c < scores.columns(); ++c) {
    const int key = Scores::column_offset(c);
    const Interval rows = local.rows_seeing_any({key, key + 1});
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      const int row = Scores::row_offset(r);
      const bool seen = (row >= rows.begin) & (row < rows.end);
      scores(r, c) = seen ? scores(r, c) : -kInfinity<Real>;
    });
  }
}

}  // namespace tw
