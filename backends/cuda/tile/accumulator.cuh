// The accumulator layout that mma and wgmma share, as a fragment (see core/fragment.hpp).
//
// A warp holds kBlocks blocks of 16 rows. In each 8x8 matrix, lane l has row l / 4 and columns
// 2 (l % 4) and the next; so a row lives in one quad of lanes.
#pragma once

#include "core/fragment.hpp"
#include "core/key_tiles.hpp"
#include "cuda/ptx/math.cuh"

namespace tw::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

TW_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
TW_DEVICE int lane_row() { return lane_index() / 4; }
TW_DEVICE int lane_column() { return lane_index() % 4 * 2; }

// Tells the compiler that all lanes hold this value, so that it can use the uniform datapath.
TW_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

TW_DEVICE Interval uniform(Interval interval) {
  return {uniform(interval.begin), uniform(interval.end)};
}

template <int kSize, Order kOrder>
TW_DEVICE TileWalk<kSize, kOrder> uniform(TileWalk<kSize, kOrder> walk) {
  return walk.through([](int value) TW_LAMBDA { return uniform(value); });
}

// Reduces over each aligned run of kLanes lanes. They all get the same bits.
template <int kLanes, class T, class Reduce>
TW_DEVICE T across_lanes(T x, Reduce reduce) {
  TW_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) x = reduce(x, __shfl_xor_sync(kWholeWarp, x, bit));
  return x;
}

// The pointer that another lane holds.
template <class T>
TW_DEVICE T* pointer_of_lane(T* own, int lane) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle moves only integers.
  return reinterpret_cast<T*>(__shfl_sync(kWholeWarp, reinterpret_cast<std::uintptr_t>(own), lane));
}

// The sum over this lane and those before it. `lane` is this thread's, however it was obtained.
TW_DEVICE int prefix_sum(int x, int lane = lane_index()) {
  TW_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_sync(kWholeWarp, x, lane - distance);
    if (lane >= distance) x += lower;
  }
  return x;
}

template <int kBlocks, int kWidth>
struct Accumulator {
  using Real = float;
  using Math = ptx::Math;
  static constexpr int kRows = 2 * kBlocks;
  static constexpr int kSteps = kWidth / 16;
  static constexpr bool kLazyRescale = true;
  static constexpr bool kPairedColumns = true;

  float blocks[kBlocks][kWidth / 2];

  TW_DEVICE static constexpr int columns() { return kWidth / 4; }
  TW_DEVICE static constexpr int row_offset(int r) { return 8 * r; }
  TW_DEVICE static constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }
  TW_DEVICE float& operator()(int r, int c) { return blocks[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }

  TW_DEVICE static float max_across_row(float x) {
    x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
    return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
  }

  TW_DEVICE static float sum_across_row(float x) {
    x += __shfl_xor_sync(kWholeWarp, x, 1);
    return x + __shfl_xor_sync(kWholeWarp, x, 2);
  }

  TW_DEVICE static bool any(bool flag) { return __any_sync(kWholeWarp, flag) != 0; }

  // Positive floats order as integers do, and Hopper has a three-input integer maximum but no such
  // float one, so this is half the instructions.
  TW_DEVICE float largest(int r, float floor) {
    int even = __float_as_int(floor);
    int odd = 0;
    TW_UNROLL
    for (int c = 0; c < columns(); c += 4) {
      even = __vimax3_s32(even, __float_as_int((*this)(r, c)), __float_as_int((*this)(r, c + 1)));
      odd = __vimax3_s32(odd, __float_as_int((*this)(r, c + 2)), __float_as_int((*this)(r, c + 3)));
    }
    return __int_as_float(max(even, odd));
  }

  TW_DEVICE float upper_bound(int r) { return largest(r, 0); }

  template <class Element>
  TW_DEVICE static float rounded(float x) {
    return Math::widen(Element{static_cast<std::uint16_t>(ptx::pack<Element>(x, 0))});
  }

  TW_DEVICE void scale(float factor) {
    for_each_element(*this, [&](float& x, int, int) TW_LAMBDA { x *= factor; });
  }

  // Some of the columns as an accumulator of their own. No register moves.
  template <int kPart>
  TW_DEVICE Accumulator<kBlocks, kPart> columns_from(int first) {
    Accumulator<kBlocks, kPart> part;
    for_each_element(part,
                     [&](float& x, int r, int c) TW_LAMBDA { x = (*this)(r, first / 4 + c); });
    return part;
  }
  template <int kPart>
  TW_DEVICE void set_columns_from(int first, Accumulator<kBlocks, kPart>& part) {
    for_each_element(part, [&](float x, int r, int c) TW_LAMBDA { (*this)(r, first / 4 + c) = x; });
  }

  // Columns 16 step to 16 step + 15 of a block, rounded. With no shuffle at all, that is the A
  // operand of the next GEMM, and what stmatrix takes.
  template <class Element>
  TW_DEVICE ptx::Matrices packed(int block, int step) const {
    ptx::Matrices result;
    TW_UNROLL
    for (int m = 0; m < 4; ++m) {
      const float* pair = &blocks[block][8 * step + 2 * m];
      result.pairs[m] = ptx::pack<Element>(pair[0], pair[1]);
    }
    return result;
  }
};

// One of a lane's rows of an accumulator, as a fragment of its own.
template <class Tile>
struct RowOf {
  using Real = float;
  using Math = ptx::Math;
  static constexpr int kRows = 1;
  static constexpr bool kLazyRescale = true;
  static constexpr bool kPairedColumns = true;

  Tile& tile;
  int row;

  TW_DEVICE static constexpr int columns() { return Tile::columns(); }
  TW_DEVICE static constexpr int row_offset(int) { return 0; }
  TW_DEVICE static constexpr int column_offset(int c) { return Tile::column_offset(c); }
  TW_DEVICE float& operator()(int, int c) { return tile(row, c); }
  TW_DEVICE static bool any(bool flag) { return Tile::any(flag); }
};

// An accumulator whose rows are keys and whose columns are query rows, as a fragment of scores.
template <class Tile>
struct Transposed {
  using Real = float;
  using Math = ptx::Math;
  static constexpr int kRows = 4 * Tile::kSteps;
  static constexpr bool kTransposed = true;

  Tile tile;

  TW_DEVICE static constexpr int columns() { return Tile::kRows; }
  TW_DEVICE static constexpr int row_offset(int r) { return Tile::column_offset(r); }
  TW_DEVICE static constexpr int column_offset(int c) { return Tile::row_offset(c); }
  TW_DEVICE float& operator()(int r, int c) { return tile(c, r); }
  TW_DEVICE static bool any(bool flag) { return Tile::any(flag); }
};

}  // namespace tw::cuda
