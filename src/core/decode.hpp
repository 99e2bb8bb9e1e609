// Decoding: a few queries against many keys. Two things then keep memory busy. The query heads that
// share a KV head are folded into the rows of one tile, so that the cache is read once; and the
// keys are cut into pieces, whose shares of each row are gathered afterwards.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/forward.hpp"

namespace tw {

// A sequence with up to this many queries is decoded.
inline constexpr int kMostDecodedQueries = 8;

// What one row of a folded tile is: tokens are its slow axis, and the group's heads its fast one.
struct FoldedRow {
  int token;
  int head;

  TW_INLINE static FoldedRow of(const Problem& problem, int kv_head, int row) {
    const int group = problem.group_size();
    return {row / group, kv_head * group + row % group};
  }
};

// How a sequence's keys are cut. The host fixes only the most pieces and their least size, so the
// cut follows the length that the device finds, under graph replay too.
class Pieces {
 public:
  Pieces() = default;  // One piece.

  // There are `jobs` tiles before cutting, for `workers` that run at once. `key_tile` divides 512.
  Pieces(const Problem& problem, std::int64_t jobs, int workers, int key_tile)
      : key_tile_(key_tile) {
    const auto seen = static_cast<int>(smaller<std::int64_t>(
        problem.keys, problem.window_left + problem.window_right + problem.queries));
    int most = kMostPieces;
    if (problem.batch_invariant) {
      // Nothing but the sequence's own keys may decide. Capacity only rules out unused pieces.
      least_keys_ = kInvariantKeys;
    } else {
      // Enough pieces for several waves, so that the last wave is a small part of the whole. More
      // may be used by a sequence that is longer than the others, and so would finish last.
      const auto even = static_cast<std::int64_t>(seen) * jobs / (std::int64_t{kWaves} * workers);
      least_keys_ = round_up(static_cast<int>(clamped<std::int64_t>(even, 256, 2048)));
      const std::int64_t room = std::int64_t{problem.kv_lengths ? kSpareWaves : kWaves} * workers;
      most = static_cast<int>(
          smaller<std::int64_t>(most, ceil_div(room, larger<std::int64_t>(jobs, 1))));
    }
    most_ = clamped(ceil_div(seen, least_keys_), 1, most);
  }

  [[nodiscard]] TW_INLINE int most() const { return most_; }

  // At least 1, even of no keys.
  [[nodiscard]] TW_INLINE int count(Interval keys) const {
    return larger(ceil_div(keys.size(), size(keys)), 1);
  }

  [[nodiscard]] TW_INLINE Interval piece(Interval keys, int index) const {
    return (Interval{0, size(keys)} + (keys.begin + index * size(keys))).within(keys);
  }

 private:
  static constexpr int kMostPieces = 64;
  static constexpr int kInvariantKeys = 512;
  static constexpr int kWaves = 8;
  static constexpr int kSpareWaves = 32;

  [[nodiscard]] TW_INLINE int round_up(int keys) const {
    return ceil_div(keys, key_tile_) * key_tile_;
  }
  [[nodiscard]] TW_INLINE int size(Interval keys) const {
    return larger(least_keys_, round_up(ceil_div(keys.size(), most_)));
  }

  int most_ = 1;
  int least_keys_ = 1;
  int key_tile_ = 1;
};

// The workspace in which the pieces of cut sequences leave their shares, and the rows that they
// accumulated, not yet normalised.
template <class Real>
class Partials {
 public:
  Partials() = default;

  // `tokens` is the most that a cut sequence has.
  Partials(const Problem& problem, int tokens, const Pieces& pieces, void* workspace)
      : data_(static_cast<Real*>(workspace)),
        heads_(problem.heads),
        tokens_(tokens),
        pieces_(pieces.most()),
        stride_(kHeader + ceil_div(problem.value_size, 4) * 4),
        bytes_(pieces_ == 1 ? 0 : offset(problem.batch, {0, 0}, 0) * sizeof(Real)) {}

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] TW_INLINE Share<Real>& share(int batch, FoldedRow row, int piece) const {
    return *reinterpret_cast<Share<Real>*>(data_ + offset(batch, row, piece));
  }
  // Aligned to 16 bytes.
  [[nodiscard]] TW_INLINE Real* output(int batch, FoldedRow row, int piece) const {
    return data_ + offset(batch, row, piece) + kHeader;
  }

 private:
  static constexpr int kHeader = 4;

  [[nodiscard]] TW_INLINE std::int64_t offset(int batch, FoldedRow row, int piece) const {
    const std::int64_t index = (std::int64_t{batch} * heads_ + row.head) * tokens_ + row.token;
    return (index * pieces_ + piece) * stride_;
  }

  Real* data_ = nullptr;
  int heads_ = 0;
  int tokens_ = 0;
  int pieces_ = 1;
  int stride_ = 0;
  std::size_t bytes_ = 0;
};

// Gives the share of the union of `count` disjoint sets of keys, and calls add(i, weight) with the
// weight of each one's output in the union's. `scale` is ScoreScales::softmax.
template <class Math, class Real, class ShareOf, class Add>
TW_INLINE Share<Real> gather_shares(int count, Real scale, ShareOf share_of, Add add) {
  Share<Real> whole{-kInfinity<Real>, 0};
  for (int i = 0; i < count; ++i)
    whole.reference = Math::max(whole.reference, share_of(i).reference);
  const Real base = whole.reference == -kInfinity<Real> ? 0 : whole.reference;
  for (int i = 0; i < count; ++i) {
    const Share<Real> share = share_of(i);
    const Real weight = Math::exp2((share.reference - base) * (scale * kLog2E<Real>));
    whole.sum += weight * share.sum;
    add(i, weight);
  }
  return whole;
}

// A row that one thread holds alone, as a fragment.
template <class RealType, class MathType>
struct LoneRow {
  using Real = RealType;
  using Math = MathType;
  static constexpr int kRows = 1;

  TW_INLINE static constexpr int row_offset(int) { return 0; }
  TW_INLINE static Real sum_across_row(Real x) { return x; }
};

// RowState::finish for a gathered row. Its output is 0 if the factor is, whatever it holds.
template <class Math, class Real>
TW_INLINE Real finish_gathered(Share<Real> whole, const TypedProblem<Real>& problem,
                               const Sequence& sequence, int batch, FoldedRow row,
                               bool writes_lse) {
  const RowState<Real, LoneRow<Real, Math>, true> state(whole);
  return state.finish(problem, sequence, {batch, row.head, row.token, 0}, writes_lse)[0];
}

}  // namespace tw
