// The tiles of forward.hpp for a CPU core, which is a team of one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "core/forward.hpp"
#include "core/math.hpp"
#include "core/schedule.hpp"
#include "kokkos/simd_product.hpp"

namespace tw::kokkos {

// A fragment (see core/fragment.hpp) of whole rows, stored one column after another.
template <class RealType, int kRowCount>
struct Lines {
  using Real = RealType;
  using Math = ExactMath<Real>;
  static constexpr int kRows = kRowCount;
  static constexpr bool kLazyRescale = false;

  Real* data;
  int count;

  [[nodiscard]] TW_INLINE int columns() const { return count; }
  TW_INLINE Real& operator()(int r, int c) const { return data[std::ptrdiff_t{c} * kRows + r]; }
  TW_INLINE static constexpr int row_offset(int r) { return r; }
  TW_INLINE static constexpr int column_offset(int c) { return c; }
  TW_INLINE static Real max_across_row(Real x) { return x; }
  TW_INLINE static Real sum_across_row(Real x) { return x; }
  TW_INLINE static bool any(bool flag) { return flag; }
};

template <class ElementType, class Shape>
class SimdTiles {
 public:
  using Element = ElementType;
  using Real = std::conditional_t<std::is_same_v<Element, double>, double, float>;
  using Product = SimdProduct<Real, Shape>;
  static constexpr int kBlockRows = Product::kRows;
  using Scores = Lines<Real, kBlockRows>;

  static constexpr int kKeyTile = 96;
  static constexpr int kMostRows = 256;
  static constexpr int kMostBlocks = kMostRows / kBlockRows;

  static std::size_t scratch_bytes(const Problem& problem, int tile_rows) {
    return Layout(problem, tile_rows).end * sizeof(Real);
  }

  // `scratch` is aligned to a cache line.
  TW_INLINE SimdTiles(const Problem& problem, int tile_rows, void* scratch)
      : problem_(problem),
        tile_rows_(tile_rows),
        layout_(problem, tile_rows),
        scratch_(static_cast<Real*>(scratch)) {}

  // Loads a tile's queries and clears its output. Returns its rows.
  TW_INLINE Interval start(QueryTile tile) {
    tile_ = tile;
    rows_ = {tile.first_row, smaller(tile.first_row + tile_rows_, problem_.queries)};
    for (int block = 0; block < blocks(); ++block) {
      const Scores queries = queries_of(block);
      const Interval rows = rows_of(block);
      if (rows.size() < kBlockRows) std::fill_n(queries.data, queries.count * kBlockRows, 0);
      for (int r = 0; r < rows.size(); ++r) {
        const auto* row = problem_.q.at<const Element>(tile.batch, tile.head, rows.begin + r);
        for (int d = 0; d < queries.count; ++d)
          queries(r, d) = widen(row[d * problem_.q.column_stride]);
      }
      std::fill_n(output_of(block).data, problem_.value_size * kBlockRows, 0);
    }
    return rows_;
  }

  [[nodiscard]] TW_INLINE int blocks() const { return ceil_div(rows_.size(), kBlockRows); }

  [[nodiscard]] TW_INLINE Interval rows_of(int block) const {
    const int first = rows_.begin + block * kBlockRows;
    return rows_.within({first, first + kBlockRows});
  }

  [[nodiscard]] TW_INLINE Corner corner(int block, int key) const {
    return {tile_.batch, tile_.head, rows_of(block).begin, key};
  }

  [[nodiscard]] TW_INLINE static bool writes_lse() { return true; }

  // The keys that multiply_keys gives scores for.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) { return keys; }

  TW_INLINE void stage(Interval keys) {
    first_staged_ = keys.begin;
    widen_rows(scratch_ + layout_.keys, layout_.key_pitch, problem_.k, keys, problem_.head_size);
    widen_rows(scratch_ + layout_.values, layout_.value_pitch, problem_.v, keys,
               problem_.value_size);
  }

  [[nodiscard]] TW_INLINE Scores multiply_keys(int block, Interval keys) const {
    const Scores scores{scratch_ + layout_.scores, keys.size()};
    const Real* first = scratch_ + layout_.keys + (keys.begin - first_staged_) * layout_.key_pitch;
    Product::multiply(scores.data, scores.count, {first, layout_.key_pitch, 1},
                      queries_of(block).data, problem_.head_size, nullptr);
    return scores;
  }

  TW_INLINE void accumulate_values(int block, Interval keys, Scores weights,
                                   const PerRow<Scores>& rescale) const {
    const Real* first =
        scratch_ + layout_.values + (keys.begin - first_staged_) * layout_.value_pitch;
    Product::multiply(output_of(block).data, problem_.value_size, {first, 1, layout_.value_pitch},
                      weights.data, weights.count, rescale.values);
  }

  TW_INLINE void store(int block, const PerRow<Scores>& factors) const {
    Scores output = output_of(block);
    normalise(output, factors);
    if (problem_.out_type == DType::kFloat32) {
      narrow_rows<float>(output, rows_of(block));
    } else {
      narrow_rows<Element>(output, rows_of(block));
    }
  }

 private:
  // Offsets into the scratch, in elements. Each part starts on a cache line.
  struct Layout {
    int key_pitch, value_pitch;
    int outputs, scores, keys, values, end;

    TW_INLINE Layout(const Problem& problem, int tile_rows)
        : key_pitch(pitch(problem.head_size)),
          value_pitch(pitch(problem.value_size)),
          outputs(tile_rows * key_pitch),
          scores(outputs + tile_rows * value_pitch),
          keys(scores + kKeyTile * kBlockRows),
          values(keys + kKeyTile * key_pitch),
          end(values + kKeyTile * value_pitch) {}

    // An odd number of cache lines, so that a column of the tile spreads over every cache set.
    TW_INLINE static int pitch(int columns) {
      constexpr int kLine = 64 / sizeof(Real);
      return (ceil_div(columns, kLine) | 1) * kLine;
    }
  };

  [[nodiscard]] TW_INLINE Scores queries_of(int block) const {
    return {scratch_ + block * kBlockRows * layout_.key_pitch, problem_.head_size};
  }

  [[nodiscard]] TW_INLINE Scores output_of(int block) const {
    return {scratch_ + layout_.outputs + block * kBlockRows * layout_.value_pitch,
            problem_.value_size};
  }

  TW_INLINE void widen_rows(Real* __restrict staged, int pitch, const View& view, Interval keys,
                            int columns) const {
    const int kv_head = problem_.kv_head_of(tile_.head);
    for (int key = keys.begin; key < keys.end; ++key, staged += pitch) {
      const auto* row = view.at<const Element>(tile_.batch, kv_head, key);
      for (int c = 0; c < columns; ++c) staged[c] = widen(row[c * view.column_stride]);
    }
  }

  template <class Out>
  TW_INLINE void narrow_rows(Scores output, Interval rows) const {
    const std::int64_t stride = problem_.out.column_stride;
    for (int r = 0; r < rows.size(); ++r) {
      Out* __restrict row = problem_.out.at<Out>(tile_.batch, tile_.head, rows.begin + r);
      for (int c = 0; c < output.count; ++c) row[c * stride] = narrow<Out>(output(r, c));
    }
  }

  const Problem& problem_;
  int tile_rows_;
  Layout layout_;
  Real* scratch_;
  QueryTile tile_{};
  Interval rows_;
  int first_staged_ = 0;
};

}  // namespace tw::kokkos
