// Decoding: a few queries against many keys. Two things then keep memory busy. The query heads that
// share a KV head are folded into the rows of one tile, so that the cache is read once; and the
// keys are cut into pieces, whose shares of each row are gathered afterwards.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/divisor.hpp"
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

// How a sequence's keys are cut. The host fixes only the rule, so the cut follows the length that
// the device finds, under graph replay too.
class Pieces {
 public:
  Pieces() = default;  // One piece.

  // There are `jobs` tiles before cutting, for `workers` that run at once. `key_tile` divides 256.
  Pieces(const Problem& problem, std::int64_t jobs, int workers, int key_tile)
      : key_tile_(key_tile) {
    const auto seen = static_cast<int>(smaller<std::int64_t>(
        problem.keys, problem.window_left + problem.window_right + problem.queries));
    const auto needed = [&](int size) { return clamped(ceil_div(seen, size), 1, kMostPieces); };
    // Under batch_invariant nothing but the sequence's own keys may decide.
    sizes_ = problem.batch_invariant ? Interval{512, 512} : Interval{256, 2048};
    const int usual =
        smaller(enough_for(larger<std::int64_t>(jobs, 1), workers), needed(sizes_.begin));
    const int most = problem.batch_invariant
                         ? needed(sizes_.end)
                         : smaller(needed(sizes_.end), room(problem, jobs, workers, usual));
    usual_ = Divisor(usual);
    most_ = Divisor(larger(most, usual));
  }

  // Enough to keep the workers busy, if the sequences are equally long.
  [[nodiscard]] TW_INLINE int usual() const { return usual_.value(); }
  // A sequence that is longer than the others would finish last, and so may have more.
  [[nodiscard]] TW_INLINE int most() const { return most_.value(); }

  // At least 1, even of no keys.
  [[nodiscard]] TW_INLINE int count(Interval keys) const {
    return larger(ceil_div(keys.size(), size(keys)), 1);
  }

  [[nodiscard]] TW_INLINE Interval piece(Interval keys, int index) const {
    return (Interval{0, size(keys)} + (keys.begin + index * size(keys))).within(keys);
  }

 private:
  static constexpr int kMostPieces = 64;

  // Each piece costs a start and a gathering, so: the fewest that nearly fill their last wave.
  static int enough_for(std::int64_t jobs, std::int64_t workers) {
    const auto fills = [&](int count) {
      return 100 * jobs * count >= 85 * ceil_div(jobs * count, workers) * workers;
    };
    int count = static_cast<int>(clamped<std::int64_t>(workers / jobs, 1, kMostPieces));
    if (const auto even = static_cast<int>(std::bit_floor(static_cast<unsigned>(count)));
        fills(even))
      return even;
    while (count < kMostPieces && !fills(count)) ++count;
    return count;
  }

  // How many pieces every sequence may be given a place for, in the grid and in the workspace.
  static int room(const Problem& problem, std::int64_t jobs, int workers, int usual) {
    const bool lengths_differ = problem.kv_lengths || problem.packed_keys.starts;
    const bool one_fills_half = 2 * jobs * usual >= std::int64_t{workers} * problem.batch;
    if (!lengths_differ || one_fills_half) return 0;
    const double piece_bytes = 4.0 * problem.batch * problem.heads * problem.value_size *
                               smaller(problem.queries, kMostDecodedQueries);
    return static_cast<int>(
        smaller(128.0 * workers / static_cast<double>(jobs + 1), (64 << 20) / (piece_bytes + 1)));
  }

  [[nodiscard]] TW_INLINE int size(Interval keys) const {
    const auto part = [&](const Divisor& count) TW_LAMBDA {
      return (count.divide(keys.size() + count.value() - 1).quotient + key_tile_ - 1) & -key_tile_;
    };
    return larger(clamped(part(usual_), sizes_.begin, sizes_.end), part(most_));
  }

  Divisor usual_, most_;
  Interval sizes_{1, 1};  // The least, and the greatest while there is room for more pieces.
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
  // In Reals, from one piece of a row to the next.
  [[nodiscard]] TW_INLINE int stride() const { return stride_; }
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

// What a share's sum and output count for beside others, the highest of whose references is `top`.
// `scale` is ScoreScales::softmax.
template <class Math, class Real>
TW_INLINE Real weight_of(Share<Real> share, Real top, Real scale) {
  const Real base = top == -kInfinity<Real> ? 0 : top;
  return Math::exp2((share.reference - base) * (scale * kLog2E<Real>));
}

// Gives the share of the union of `count` disjoint sets of keys, and calls add(i, weight) with the
// weight of each one's output in the union's.
template <class Math, class Real, class ShareOf, class Add>
TW_INLINE Share<Real> gather_shares(int count, Real scale, ShareOf share_of, Add add) {
  Share<Real> whole{-kInfinity<Real>, 0};
  for (int i = 0; i < count; ++i)
    whole.reference = Math::max(whole.reference, share_of(i).reference);
  for (int i = 0; i < count; ++i) {
    const Share<Real> share = share_of(i);
    const Real weight = weight_of<Math>(share, whole.reference, scale);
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
