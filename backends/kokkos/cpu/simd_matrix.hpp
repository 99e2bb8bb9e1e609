// Matrices in a CPU core's scratch, and the ways in and out of them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "core/math.hpp"
#include "kokkos/algorithm/block.hpp"

namespace tw::kokkos {

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kResidentBytes = 512 << 10;  // What a task can keep in its core's own cache.

// Each line starts on a vector, and has space for a whole number of them.
template <class Real>
struct Matrix {
  Real* data;
  int pitch;

  // An odd number of cache lines, so that a column spreads over every cache set.
  TW_INLINE static int pitch_for(int columns) {
    constexpr int kLine = kCacheLineBytes / sizeof(Real);
    return (ceil_div(columns, kLine) | 1) * kLine;
  }

  TW_INLINE Real* operator[](int line) const { return data + std::ptrdiff_t{line} * pitch; }
  [[nodiscard]] TW_INLINE Matrix from(int line, int column = 0) const {
    return {(*this)[line] + column, pitch};
  }
  TW_INLINE void clear(int lines) const { std::fill(data, (*this)[lines], 0); }
};

// Each index picks a lane of a, or of b if it is past a's last. GCC 11 has only its own builtin.
template <int... kIndex, class Vector>
TW_INLINE Vector shuffle(const Vector& a, const Vector& b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kIndex...});
#endif
}

// Hands out the scratch. With no memory, it only measures.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : memory_(static_cast<std::byte*>(memory)) {}

  template <class Real>
  Matrix<Real> take(int lines, int pitch) {
    const std::size_t offset = std::exchange(used_, used_ + sizeof(Real) * lines * pitch);
    return {memory_ == nullptr ? nullptr : reinterpret_cast<Real*>(memory_ + offset), pitch};
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

// A fragment (see core/fragment.hpp) of whole rows, stored one column after another.
template <class RealType, int kRowCount>
struct Lines {
  using Real = RealType;
  using Math = ExactMath<Real>;
  static constexpr int kRows = kRowCount;
  static constexpr bool kLazyRescale = false;

  Real* data;
  int count;

  [[nodiscard]] TW_INLINE Matrix<Real> matrix() const { return {data, kRows}; }
  [[nodiscard]] TW_INLINE int columns() const { return count; }
  TW_INLINE Real& operator()(int r, int c) const { return data[std::ptrdiff_t{c} * kRows + r]; }
  TW_INLINE static constexpr int row_offset(int r) { return r; }
  TW_INLINE static constexpr int column_offset(int c) { return c; }
  TW_INLINE static Real max_across_row(Real x) { return x; }
  TW_INLINE static Real sum_across_row(Real x) { return x; }
  TW_INLINE static bool any(bool flag) { return flag; }
};

// A head's rows are often a page or more apart, and the processor's own prefetcher stops there.
template <class T>
TW_INLINE void prefetch_ahead(const View& tensor, const Block& block, int row, int columns) {
  constexpr int kRowsAhead = 8;
  if (!block.is_live(row + kRowsAhead) || tensor.column_stride != 1) return;
  const T* first = block.row<const T>(tensor, row + kRowsAhead);
  for (int c = 0; c < columns; c += kCacheLineBytes / sizeof(T)) __builtin_prefetch(first + c);
}

template <class Real, class Shape>
class SimdMoves {
 public:
  static constexpr int kLanes = Shape::kVectorBytes / sizeof(Real);

  // Fills a line with Kept values for each of `rows`, and pads it with zeros to a whole vector.
  template <class T, class Kept = Real>
  static void load(Matrix<Real> to, const View& tensor, const Block& block, Interval rows,
                   int columns) {
    Shape::run([=]() TW_LAMBDA {
      using Entry [[gnu::may_alias]] = std::conditional_t<sizeof(Kept) == 2, std::uint16_t, Real>;
      constexpr int kPerVector = Shape::kVectorBytes / sizeof(Kept);
      const int padded = ceil_div(columns, kPerVector) * kPerVector;
      for (int row = rows.begin; row < rows.end; ++row) {
        prefetch_ahead<T>(tensor, block, row, columns);
        auto* __restrict line = reinterpret_cast<Entry*>(to[row - rows.begin]);
        const int count = block.is_live(row) ? columns : 0;
        const T* source = count == 0 ? nullptr : block.row<const T>(tensor, row);
        int first = 0;
        const int in_vectors = tensor.column_stride == 1 ? count - count % kPerVector : 0;
        if constexpr (std::is_same_v<Kept, T>) {
          for (; first < in_vectors; first += kPerVector)
            std::memcpy(line + first, source + first, Shape::kVectorBytes);
        } else if constexpr (std::is_same_v<Kept, Real> &&
                             requires { Shape::widen(to.data, source); }) {
          for (; first < in_vectors; first += kLanes) Shape::widen(line + first, source + first);
        }
        if (first == padded) continue;
        for (int c = first; c < count; ++c) {
          if constexpr (std::is_same_v<Kept, Real>) {
            line[c] = widen(source[c * tensor.column_stride]);
          } else if constexpr (std::is_same_v<Kept, T>) {
            line[c] = source[c * tensor.column_stride].bits;
          } else {  // bf16 holds any T exactly.
            line[c] = bit_cast<std::uint32_t>(widen(source[c * tensor.column_stride])) >> 16;
          }
        }
        for (int c = count; c < padded; ++c) line[c] = 0;
      }
    });
  }

  // Writes factor times a line to each of `rows`.
  template <class T>
  static void store(const View& tensor, const Block& block, Interval rows, int columns,
                    Matrix<Real> from, Real factor = 1) {
    Shape::run([=]() TW_LAMBDA {
      for (int row = rows.begin; row < rows.end; ++row) {
        T* __restrict target = block.row<T>(tensor, row);
        if (block.is_live(row)) {
          const Real* line = from[row - rows.begin];
          for (int c = 0; c < columns; ++c)
            target[c * tensor.column_stride] = narrow<T>(line[c] * factor);
        } else {
          for (int c = 0; c < columns; ++c) target[c * tensor.column_stride] = T{};
        }
      }
    });
  }

  // Both extents, which are those of `from`, are rounded up to whole vectors.
  static void transpose(Matrix<Real> to, Matrix<Real> from, int lines, int columns) {
    Shape::run([=]() TW_LAMBDA {
      for (int i = 0; i < lines; i += kLanes) {
        for (int j = 0; j < columns; j += kLanes) {
          transpose_square(to.from(j, i), from.from(i, j),
                           std::make_integer_sequence<int, kLanes>{});
        }
      }
    });
  }

 private:
  using Vector [[gnu::vector_size(Shape::kVectorBytes), gnu::may_alias]] = Real;

  // A perfect shuffle rotates the bits of an element's index by one. Half a rotation swaps the bits
  // of its line with those of its column.
  template <int... kLane>
  TW_INLINE static void transpose_square(Matrix<Real> to, Matrix<Real> from,
                                         std::integer_sequence<int, kLane...>) {
    constexpr int kHalf = kLanes / 2;
    Vector lines[kLanes] = {*reinterpret_cast<const Vector*>(from[kLane])...};
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
      const Vector before[kLanes] = {lines[kLane]...};
#pragma GCC unroll 8
      for (int i = 0; i < kHalf; ++i) {
        lines[2 * i] = shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(before[i], before[i + kHalf]);
        lines[2 * i + 1] =
            shuffle<(kHalf + kLane / 2 + kLane % 2 * kLanes)...>(before[i], before[i + kHalf]);
      }
    }
    ((*reinterpret_cast<Vector*>(to[kLane]) = lines[kLane]), ...);
  }
};

}  // namespace tw::kokkos
