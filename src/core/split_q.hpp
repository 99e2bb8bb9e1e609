// Split-Q, the backward pass's counterpart of split-KV. A block owns a key tile, so with grouped
// heads or few keys there are too few blocks for a GPU. The rows that see a key tile are then
// divided among several blocks, by heads first. Each writes its dK and dV to the workspace in the
// accumulator's type, and a later launch sums those in a fixed order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sequence.hpp"

namespace tw {

// Every key tile is split at the same heads and rows. So the blocks that add to one tile of dQ
// reach it at the same point of their walks.
struct QuerySplits {
  int across_heads = 1;
  int across_rows = 1;
  int heads = kMaxLength;  // Of a GQA group, in each split.
  int rows = kMaxLength;   // In each split: whole query tiles.

  [[nodiscard]] TW_INLINE int count() const { return across_heads * across_rows; }

  [[nodiscard]] TW_INLINE Interval heads_of(const Problem& problem, int kv_head, int split) const {
    const int group = problem.group_size();
    const int first = split % across_heads * heads;
    return Interval{first, across_heads == 1 ? group : smaller(first + heads, group)} +
           kv_head * group;
  }
  [[nodiscard]] TW_INLINE Interval rows_of(int split) const {
    return Interval{0, rows} + split / across_heads * rows;
  }
  // Where a split writes its dK and dV, in the problem that SplitQWorkspace::writing_partials
  // gives.
  [[nodiscard]] TW_INLINE int result_head(int kv_head, int split) const {
    return kv_head * count() + split;
  }
};

// The partial sums, as a tensor like k with a head for each split and rows of dK and then dV. It is
// small, since only a problem with few key tiles is split, and so its indices fit 32 bits.
template <class Real>
class SplitQWorkspace {
 public:
  SplitQWorkspace(const Problem& problem, QuerySplits splits, void* memory)
      : memory_(static_cast<Real*>(memory)),
        splits_(splits.count()),
        columns_(problem.head_size + problem.value_size),
        rows_(splits_ == 1 ? 0 : static_cast<int>(key_rows(problem))) {}

  static double bytes(const Problem& problem, int splits) {
    if (splits == 1) return 0;
    return key_rows(problem) * problem.kv_heads * splits *
           (problem.head_size + problem.value_size) * sizeof(Real);
  }

  // The problem as the kernel for dK and dV is given it.
  [[nodiscard]] Problem writing_partials(Problem problem) const {
    if (splits_ == 1) return problem;
    const std::int64_t row_stride = std::int64_t{problem.kv_heads} * splits_ * columns_;
    const std::int64_t batch_stride = problem.packed_keys.starts ? 0 : problem.keys * row_stride;
    problem.d.k = problem.d.v = {memory_, batch_stride, columns_, row_stride, 1};
    problem.d.v.data = memory_ + problem.head_size;
    problem.d.type = kDTypeOf<Real>;
    return problem;
  }

  // A task sums kRun neighbouring columns. If that is more than one, the gradients' rows must be
  // contiguous, and aligned for it.
  template <int kRun>
  [[nodiscard]] TW_INLINE int tasks(const Problem& problem) const {
    return rows_ * problem.kv_heads * (columns_ / kRun);
  }

  // Element is q's type.
  template <class Element, int kRun>
  TW_INLINE void sum(const Problem& problem, unsigned task) const {
    const unsigned runs = columns_ / kRun;
    const unsigned line = task / runs;
    const auto column = static_cast<int>(task % runs * kRun);
    const auto head = static_cast<int>(line % problem.kv_heads);
    const unsigned key = line / problem.kv_heads;
    const Packing& packing = problem.packed_keys;
    const auto batch = static_cast<int>(key / packing.rows);
    const auto row = static_cast<int>(key % packing.rows);

    const auto* part =
        reinterpret_cast<const Run<Real, kRun>*>(memory_) + line * splits_ * runs + column / kRun;
    Run<Real, kRun> total{};
    for (int first = 0; first < splits_; first += kLoadsInFlight) {
      Run<Real, kRun> terms[kLoadsInFlight]{};
      TW_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i < splits_) terms[i] = part[(first + i) * runs];
      }
      TW_UNROLL
      for (int i = 0; i < kLoadsInFlight * kRun; ++i)
        total.at[i % kRun] += terms[i / kRun].at[i % kRun];
    }
    // No block writes the partials of a row that belongs to no sequence.
    if (row < entry_or(packing.starts, 0, 0) ||
        row >= entry_or(packing.starts, problem.batch, packing.rows)) {
      return;
    }

    const bool of_keys = column < problem.head_size;
    const View& view = of_keys ? problem.d.k : problem.d.v;
    const std::int64_t offset =
        (of_keys ? column : column - problem.head_size) * view.column_stride;
    const auto store = [&](auto zero) TW_LAMBDA {
      using T = decltype(zero);
      Run<T, kRun> rounded;
      TW_UNROLL
      for (int i = 0; i < kRun; ++i) rounded.at[i] = narrow<T>(total.at[i]);
      *reinterpret_cast<Run<T, kRun>*>(view.at<T>(batch, head, row) + offset) = rounded;
    };
    if (problem.d.type == DType::kFloat32) return store(float{});
    store(Element{});
  }

 private:
  static constexpr int kLoadsInFlight = 8;

  template <class T, int kRun>
  struct alignas(kRun * sizeof(T)) Run {
    T at[kRun];
  };

  static double key_rows(const Problem& problem) {
    return problem.packed_keys.rows * (problem.packed_keys.starts ? 1.0 : problem.batch);
  }

  Real* memory_;
  int splits_;
  int columns_;
  int rows_;  // Of k, in the whole batch. 0 if there is nothing to sum.
};

}  // namespace tw
