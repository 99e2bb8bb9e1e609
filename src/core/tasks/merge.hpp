// Attention over the union of disjoint sets of keys, from the result for each. With a part's
// weight w = exp(its lse - lse):
//
//   lse = log sum of exp(part's lse)       part's d_out = w d_out
//   out = sum of w (part's out)            part's d_lse = w (d_out.(part's out - out) + d_lse)
//
// A part whose lse is -inf is never read. The work comes in tasks that share nothing, so a
// platform only has to call run_task for each.
#pragma once

#include <cstdint>

#include "core/math.hpp"
#include "core/problem.hpp"

namespace tw {

// One validated call. All of it must fit in a kernel's 4 KB of arguments.
struct Merge {
  static constexpr int kMaxParts = 16;
  static constexpr int kRun = 8;  // Columns that a task handles at a time.

  struct Result {
    View out, lse;
  };

  Pass pass = Pass::kForward;
  int batch = 0;
  int queries = 0;
  int heads = 0;
  int value_size = 0;
  int lanes = 1;  // Tasks that share a row's columns.
  int count = 0;
  DType part_type = DType::kAbsent;
  DType whole_type = DType::kAbsent;
  bool aligned = false;  // Every run is whole, contiguous and on a 16-byte boundary.

  Result whole;  // The output; in the backward pass its gradient. The lse is optional.
  Result parts[kMaxParts];
  Result d_parts[kMaxParts];

  [[nodiscard]] TW_INLINE std::int64_t rows() const {
    return std::int64_t{batch} * queries * heads;
  }
  // In the backward pass, each row has one more for its d_lses.
  [[nodiscard]] TW_INLINE std::int64_t tasks() const {
    return rows() * (pass == Pass::kForward ? lanes : lanes + 1);
  }
};

template <class Real>
class MergeRow {
 public:
  TW_INLINE MergeRow(const Merge& merge, std::int64_t index)
      : merge_(merge),
        batch_(static_cast<int>(index / merge.heads / merge.queries)),
        row_(static_cast<int>(index / merge.heads % merge.queries)),
        head_(static_cast<int>(index % merge.heads)) {
    TW_NO_UNROLL
    for (int p = 0; p < merge.count; ++p) top_ = larger(top_, entry(merge.parts[p].lse));
    for_each_part([&](int, Real term) TW_LAMBDA { total_ += term; });
    normaliser_ = 1 / total_;
  }

  TW_INLINE void forward(int lane) const {
    if (lane == 0 && merge_.whole.lse)
      entry(merge_.whole.lse) = total_ == 0 ? -kInfinity<Real> : top_ + Math::log(total_);
    TW_NO_UNROLL
    for (int column = lane * kRun; column < merge_.value_size; column += merge_.lanes * kRun) {
      Run<Real> sum{};
      for_each_part([&](int p, Real weight) TW_LAMBDA {
        const Run<Real> part = load(merge_.parts[p].out, merge_.part_type, column);
        for (int c = 0; c < kRun; ++c) sum.at[c] += weight * part.at[c];
      });
      store(merge_.whole.out, merge_.whole_type, column, sum);
    }
  }

  TW_INLINE void backward_outs(int lane) const {
    TW_NO_UNROLL
    for (int column = lane * kRun; column < merge_.value_size; column += merge_.lanes * kRun) {
      const Run<Real> d_out = load(merge_.whole.out, merge_.whole_type, column);
      TW_NO_UNROLL
      for (int p = 0; p < merge_.count; ++p) {
        const Real lse = entry(merge_.parts[p].lse);
        Run<Real> d_part{};
        if (lse != -kInfinity<Real>) {
          const Real weight = weight_of(lse);
          for (int c = 0; c < kRun; ++c) d_part.at[c] = weight * d_out.at[c];
        }
        store(merge_.d_parts[p].out, merge_.part_type, column, d_part);
      }
    }
  }

  // Each part's d_lse holds the dot product of its out with d_out until their mean is known.
  TW_INLINE void backward_lses() const {
    TW_NO_UNROLL
    for (int p = 0; p < merge_.count; ++p) entry(merge_.d_parts[p].lse) = 0;
    Real mean = 0;
    for_each_part([&](int p, Real weight) TW_LAMBDA {
      Real product = 0;
      TW_NO_UNROLL
      for (int column = 0; column < merge_.value_size; column += kRun) {
        const Run<Real> d_out = load(merge_.whole.out, merge_.whole_type, column);
        const Run<Real> part = load(merge_.parts[p].out, merge_.part_type, column);
        for (int c = 0; c < kRun; ++c) product += d_out.at[c] * part.at[c];
      }
      entry(merge_.d_parts[p].lse) = product;
      mean += weight * product;
    });
    const Real d_lse = merge_.whole.lse ? entry(merge_.whole.lse) : 0;
    for_each_part([&](int p, Real weight) TW_LAMBDA {
      Real& gradient = entry(merge_.d_parts[p].lse);
      gradient = weight * (gradient - mean + d_lse);
    });
  }

 private:
  using Math = ExactMath<Real>;
  static constexpr int kRun = Merge::kRun;

  template <class T>
  struct alignas(16) Run {
    T at[kRun];
  };

  [[nodiscard]] TW_INLINE Real& entry(const View& view) const {
    return *view.at<Real>(batch_, head_, row_);
  }

  [[nodiscard]] TW_INLINE Real weight_of(Real lse) const {
    return Math::exp2((lse - top_) * kLog2E<Real>) * normaliser_;
  }

  // Those that are not empty, with their weights.
  template <class Visit>
  TW_INLINE void for_each_part(Visit visit) const {
    TW_NO_UNROLL
    for (int p = 0; p < merge_.count; ++p) {
      const Real lse = entry(merge_.parts[p].lse);
      if (lse != -kInfinity<Real>) visit(p, weight_of(lse));
    }
  }

  // Calls visit with the address of an element, in its own type.
  template <class Visit>
  TW_INLINE void locate(const View& view, DType type, int column, Visit visit) const {
    const std::int64_t offset = column * view.column_stride;
    if (type == DType::kFloat32) return visit(view.at<float>(batch_, head_, row_) + offset);
    if constexpr (std::is_same_v<Real, double>) {
      visit(view.at<double>(batch_, head_, row_) + offset);
    } else if (type == DType::kFloat16) {
      visit(view.at<Half>(batch_, head_, row_) + offset);
    } else {
      visit(view.at<BFloat16>(batch_, head_, row_) + offset);
    }
  }

  // Columns past the row's end are 0.
  [[nodiscard]] TW_INLINE Run<Real> load(const View& view, DType type, int column) const {
    Run<Real> values;
    locate(view, type, column, [&](auto* first) TW_LAMBDA {
      Run<std::remove_pointer_t<decltype(first)>> stored{};
      if (merge_.aligned) {
        stored = *reinterpret_cast<decltype(&stored)>(first);
      } else {
        for (int c = 0; c < kRun; ++c) {
          if (column + c < merge_.value_size) stored.at[c] = first[c * view.column_stride];
        }
      }
      for (int c = 0; c < kRun; ++c) values.at[c] = widen(stored.at[c]);
    });
    return values;
  }

  TW_INLINE void store(const View& view, DType type, int column, const Run<Real>& values) const {
    locate(view, type, column, [&](auto* first) TW_LAMBDA {
      using Element = std::remove_pointer_t<decltype(first)>;
      Run<Element> stored;
      for (int c = 0; c < kRun; ++c) stored.at[c] = narrow<Element>(values.at[c]);
      if (merge_.aligned) {
        *reinterpret_cast<Run<Element>*>(first) = stored;
      } else {
        for (int c = 0; c < kRun; ++c) {
          if (column + c < merge_.value_size) first[c * view.column_stride] = stored.at[c];
        }
      }
    });
  }

  const Merge& merge_;
  int batch_;
  int row_;
  int head_;
  Real top_ = -kInfinity<Real>;
  Real total_ = 0;
  Real normaliser_ = 1;
};

template <class Real>
TW_INLINE void run_merge_task_in(const Merge& merge, std::int64_t task) {
  const std::int64_t first_lse_task = merge.rows() * merge.lanes;
  if (task >= first_lse_task) return MergeRow<Real>(merge, task - first_lse_task).backward_lses();
  const MergeRow<Real> row(merge, task / merge.lanes);
  const auto lane = static_cast<int>(task % merge.lanes);
  merge.pass == Pass::kForward ? row.forward(lane) : row.backward_outs(lane);
}

TW_INLINE void run_task(const Merge& merge, std::int64_t task) {
  if (merge.part_type == DType::kFloat64) return run_merge_task_in<double>(merge, task);
  run_merge_task_in<float>(merge, task);
}

}  // namespace tw
