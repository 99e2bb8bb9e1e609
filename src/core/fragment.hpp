// A fragment is the part of a score tile that one thread holds. Backends supply the type; all that
// core does to scores is written against this description:
//
//   using Real, Math;             the arithmetic type; exp2, log and tanh for it
//   kRows, columns()              how many rows and columns the thread holds
//   operator()(r, c)              one of its elements
//   row_offset(r)                 where that element lies, from element (0, 0); both increase
//   column_offset(c)
//   kPairedColumns                optional: each even column is followed by its neighbour
//   kTransposed                   optional: the thread holds many rows and few columns
//   max_across_row(x)             combine one value from each thread that shares a row
//   sum_across_row(x)
//   any(flag)                     a vote among the threads that branch together
//   kLazyRescale                  whether OnlineSoftmax rescales conditionally, which costs a vote
//   upper_bound(r)                with kLazyRescale: any value that no element of row r exceeds
//   largest(r, floor)             optional, with rounded<T>(x): the larger of `floor`, which is not
//                                 negative, and row r's elements
//   raise_to_maxima(top)          optional, in place of upper_bound: the two passes of a softmax
//   exponentiate(a, b, sums)      step, each over all rows at once; x becomes exp2(a * x + b[r])
#pragma once

#include "core/portability.hpp"

namespace tw {

// The coordinates of a fragment's element (0, 0) among the scores.
struct TileCoord {
  int batch;
  int head;
  int row;
  int key;
};

// One value for each of a fragment's rows.
template <class Fragment, class T = typename Fragment::Real>
struct PerRow {
  T values[Fragment::kRows];

  TW_INLINE T& operator[](int r) { return values[r]; }
  TW_INLINE const T& operator[](int r) const { return values[r]; }
};

template <class Fragment, class Visit>
TW_INLINE void for_each_row(Visit visit) {
  TW_UNROLL
  for (int r = 0; r < Fragment::kRows; ++r) visit(r);
}

// Rows are innermost because that is the axis along which a CPU vectorises.
template <class Fragment, class Visit>
TW_INLINE void for_each_element(Fragment& fragment, Visit visit) {
  TW_UNROLL
  for (int c = 0; c < fragment.columns(); ++c) {
    TW_UNROLL
    for (int r = 0; r < Fragment::kRows; ++r) visit(fragment(r, c), r, c);
  }
}

template <class Fragment, class Factors>
TW_INLINE void scale_rows(Fragment& fragment, const Factors& factors) {
  for_each_element(fragment, [&](auto& x, int r, int) TW_LAMBDA { x *= factors[r]; });
}

}  // namespace tw
