// The rows of a packed result that belong to no sequence: those before the first offset, and from
// the last on. They are written as empty rows are. Usually there are none, and finding that out
// takes two loads.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace tw {

// A thread's place among those that do the writing together. A group takes a row at a time, and its
// lanes take neighbouring columns.
struct Writer {
  int group;
  int groups;
  int lane;
  int lanes;

  [[nodiscard]] TW_INLINE int thread() const { return group * lanes + lane; }
  [[nodiscard]] TW_INLINE int threads() const { return groups * lanes; }
};

// With kAligned, rows are contiguous and 16-byte aligned, and are written 16 bytes at a time.
template <bool kAligned>
class UnownedRows {
 public:
  TW_INLINE static void clear_outputs(const Problem& problem, Writer writer) {
    const UnownedRows rows(problem.packed_queries, problem.batch, writer);
    if (rows.count_ == 0) return;
    rows.zero(problem.out, problem.out_type, problem.heads, problem.value_size);
    if (!problem.lse) return;
    if (!kAligned && problem.type == DType::kFloat64) {
      rows.empty_lses<double>(problem);
    } else {
      rows.empty_lses<float>(problem);
    }
  }

  TW_INLINE static void clear_gradients(const Problem& problem, const Gradients& d, Writer writer) {
    const UnownedRows rows(problem.packed_queries, problem.batch, writer);
    const UnownedRows keys(problem.packed_keys, problem.batch, writer);
    rows.zero(d.q, d.type, problem.heads, problem.head_size);
    keys.zero(d.k, d.type, problem.kv_heads, problem.head_size);
    keys.zero(d.v, d.type, problem.kv_heads, problem.value_size);
  }

 private:
  template <class T>
  struct alignas(kAligned ? 16 : sizeof(T)) Run {
    static constexpr int kLength = kAligned ? 16 / sizeof(T) : 1;
    T elements[kLength];
  };

  TW_INLINE UnownedRows(const Packing& packing, int batch, Writer writer) : writer_(writer) {
    if (!packing.starts) return;
    before_ = clamped(*packing.starts.at<const int>(0), 0, packing.rows);
    owned_ = clamped(*packing.starts.at<const int>(batch), before_, packing.rows) - before_;
    count_ = packing.rows - owned_;
  }

  [[nodiscard]] TW_INLINE int row(int nth) const { return nth < before_ ? nth : nth + owned_; }

  TW_INLINE void zero(const View& view, DType type, int heads, int columns) const {
    if (type == DType::kFloat32) return zero<float>(view, heads, columns);
    if (!kAligned && type == DType::kFloat64) return zero<double>(view, heads, columns);
    zero<std::uint16_t>(view, heads, columns);
  }

  template <class T>
  TW_INLINE void zero(const View& view, int heads, int columns) const {
    constexpr int kLength = Run<T>::kLength;
    const std::int64_t stride = kAligned ? 1 : view.column_stride;
    TW_NO_UNROLL
    for (int nth = writer_.group; nth < count_; nth += writer_.groups) {
      TW_NO_UNROLL
      for (int column = writer_.lane * kLength; column < columns;
           column += writer_.lanes * kLength) {
        T* first = view.at<T>(0, 0, row(nth)) + column * stride;
        TW_NO_UNROLL
        for (int head = 0; head < heads; ++head)
          *reinterpret_cast<Run<T>*>(first + head * view.head_stride) = {};
      }
    }
  }

  // An LSE is contiguous along its rows, so here neighbouring lanes take neighbouring rows.
  template <class Real>
  TW_INLINE void empty_lses(const Problem& problem) const {
    TW_NO_UNROLL
    for (int nth = writer_.thread(); nth < count_; nth += writer_.threads()) {
      TW_NO_UNROLL
      for (int head = 0; head < problem.heads; ++head)
        *problem.lse.at<Real>(0, head, row(nth)) = -kInfinity<Real>;
    }
  }

  Writer writer_;
  int before_ = 0;
  int owned_ = 0;
  int count_ = 0;
};

// The same as tasks for a platform, after a call whose kernels do not write those rows.
struct Clearing {
  Problem problem;
  int groups = 0;
  int lanes = 1;

  // Up to `most_groups` groups of `group_lanes` tasks. None if no result is packed.
  Clearing(const Problem& given, int most_groups, int group_lanes)
      : problem(given), lanes(group_lanes) {
    const auto rows = [](const Packing& packing) { return packing.starts ? packing.rows : 0; };
    const int keys = problem.pass == Pass::kBackward ? rows(problem.packed_keys) : 0;
    groups = smaller(larger(rows(problem.packed_queries), keys), most_groups);
  }

  [[nodiscard]] TW_INLINE std::int64_t tasks() const { return std::int64_t{groups} * lanes; }
};

TW_INLINE void run_task(const Clearing& clearing, std::int64_t task) {
  const auto index = static_cast<int>(task);
  const Writer writer{index / clearing.lanes, clearing.groups, index % clearing.lanes,
                      clearing.lanes};
  if (clearing.problem.pass == Pass::kForward) {
    UnownedRows<false>::clear_outputs(clearing.problem, writer);
  } else {
    UnownedRows<false>::clear_gradients(clearing.problem, clearing.problem.d, writer);
  }
}

}  // namespace tw
