// How a warp computes the RowTerms of a strip of 16 rows, from out, d_out and lse.
#pragma once

#include "cuda/backward/strips.cuh"
#include "cuda/ptx/copy.cuh"

namespace tw::cuda {

// The row of its strip that a lane has. Two lanes have each, and the first gets its terms.
TW_DEVICE int row_in_strip() { return lane_index() / 8 * 4 + lane_index() % 4; }
TW_DEVICE bool gets_terms() { return lane_index() % 8 < 4; }

TW_DEVICE float sum_across_lanes(float x, int lanes) {
  TW_UNROLL
  for (int bit = 1; bit < lanes; bit *= 2) x += __shfl_xor_sync(kWholeWarp, x, bit);
  return x;
}

// Eight elements, or zeros.
template <class T>
struct Eight {
  T elements[8];

  TW_DEVICE static Eight load(const T* first, bool exists) {
    struct {
      uint4 chunks[sizeof(T) / 2];
    } raw;
    TW_UNROLL
    for (unsigned i = 0; i < sizeof(T) / 2; ++i)
      raw.chunks[i] = ptx::load_global(reinterpret_cast<const uint4*>(first) + i, exists);
    return bit_cast<Eight>(raw);
  }
};

// dO.O. Eight lanes share four rows; lane i of them ends up with the sum for row i % 4.
template <class Element, class Out>
TW_DEVICE float dot_rows(const Problem& problem, const Strip& strip, const Sequence& sequence) {
  const int first_row = strip.first_row + lane_index() / 8 * 4;
  float dots[4] = {};
  for (int column = lane_index() % 8 * 8; column < problem.value_size; column += 64) {
    Eight<Out> out[4];
    Eight<Element> d_out[4];
    TW_UNROLL
    for (int r = 0; r < 4; ++r) {
      const int row = sequence.query_rows.begin + first_row + r;
      const bool in_use = first_row + r < sequence.queries;
      out[r] = Eight<Out>::load(problem.out.at<const Out>(strip.batch, strip.head, row) + column,
                                in_use);
      d_out[r] = Eight<Element>::load(
          problem.d.out.at<const Element>(strip.batch, strip.head, row) + column, in_use);
    }
    TW_UNROLL
    for (int i = 0; i < 4 * 8; ++i) {
      dots[i / 8] += ptx::Math::widen(out[i / 8].elements[i % 8]) *
                     ptx::Math::widen(d_out[i / 8].elements[i % 8]);
    }
  }
  float mine = 0;
  TW_UNROLL
  for (int r = 0; r < 4; ++r) {
    const float dot = sum_across_lanes(dots[r], 8);
    mine = lane_index() % 4 == r ? dot : mine;
  }
  return mine;
}

// Starts the loads that would otherwise wait for dot_rows's first. A small call is all latency.
template <class Element, class Out>
TW_DEVICE void prefetch_row(const Problem& problem, const Strip& strip, int row) {
  ptx::prefetch_to_l1(problem.lse.at<const float>(strip.batch, strip.head, row));
  TW_NO_UNROLL
  for (int column = 64; column < problem.value_size; column += 64) {
    const void* out = problem.out.at<const Out>(strip.batch, strip.head, row) + column;
    const void* d_out = problem.d.out.at<const Element>(strip.batch, strip.head, row) + column;
    ptx::prefetch_to_l2(gets_terms() ? out : d_out);
  }
}

template <class Element, class Out>
TW_DEVICE RowTerms<float> strip_terms(const Backward& pass, const Strip& strip,
                                      const Sequence& sequence) {
  const Problem& problem = pass.problem;
  const int row = strip.first_row + row_in_strip();
  if (row < sequence.queries)
    prefetch_row<Element, Out>(problem, strip, sequence.query_rows.begin + row);
  const float dot = dot_rows<Element, Out>(problem, strip, sequence);
  if (!gets_terms()) return {};
  return RowTerms<float>::of<ptx::Math>(problem, sequence, strip.batch, strip.head, row, dot,
                                        pass.may_have_bias);
}

}  // namespace tw::cuda
