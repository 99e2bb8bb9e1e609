// What a tile policy of a decode kernel says, and the shared memory that follows from it.
#pragma once

#include "core/softmax.hpp"
#include "cuda/tile/shared_tile.hpp"

namespace tw::cuda {

inline constexpr int kDecodeWarps = 4;
inline constexpr int kDecodeThreads = kDecodeWarps * 32;
inline constexpr int kDecodeRows = kDecodeWarps * 16;

struct DecodePolicy {
  int head_size;
  int value_size = head_size;
  bool fp8_cache = false;
  int slices;      // In a stage. Up to this many warps can split it for the same rows.
  int slice_keys;  // What a warp takes at a time.
  int stages;
  int blocks_per_sm;
};

// Stored is the type of the cache.
template <class Stored, const DecodePolicy& kPolicy, bool kSwizzled = true>
struct DecodeShared {
  using KeySlice = SharedTile<Stored, kPolicy.slice_keys, kPolicy.head_size, kSwizzled>;
  using ValueSlice = SharedTile<Stored, kPolicy.slice_keys, kPolicy.value_size, kSwizzled>;

  struct Buffers {
    KeySlice k[kPolicy.slices];
    ValueSlice v[kPolicy.slices];
  };

  // The epilogue's buffer: eight rows of partial output from each warp. A lane stores a run of two
  // floats, or of four over fp8, and the padding spreads the rows of one store over all banks.
  struct Exchange {
    static constexpr int kRows = 8 * kDecodeWarps;
    static constexpr int kRun = kPolicy.fp8_cache ? 4 : 2;
    static constexpr int kStride = kPolicy.value_size + (kSwizzled ? 4 * kRun : 0);

    TW_INLINE static constexpr std::uint32_t offset(int row, int column) {
      return (row * kStride + column) * sizeof(float);
    }

    float outputs[kRows * kStride];
    PartialState<float> states[kRows];
  };

  union {
    Buffers stages[kPolicy.stages];
    Exchange exchange;
  };
};

// For sm80 and sm90. A stage is 32 or 40 KB.
namespace decode_policies {

// clang-format off
inline constexpr DecodePolicy d64{
    .head_size = 64, .slices = 4, .slice_keys = 32, .stages = 2, .blocks_per_sm = 2};
inline constexpr DecodePolicy d128{
    .head_size = 128, .slices = 4, .slice_keys = 16, .stages = 2, .blocks_per_sm = 2};
inline constexpr DecodePolicy d192{
    .head_size = 192, .value_size = 128, .slices = 4, .slice_keys = 16, .stages = 2,
    .blocks_per_sm = 2};
inline constexpr DecodePolicy d256{
    .head_size = 256, .slices = 2, .slice_keys = 16, .stages = 3, .blocks_per_sm = 2};
// These rows fill half of each panel.
inline constexpr DecodePolicy d64_fp8{
    .head_size = 64, .fp8_cache = true, .slices = 4, .slice_keys = 32, .stages = 3,
    .blocks_per_sm = 2};
inline constexpr DecodePolicy d128_fp8{
    .head_size = 128, .fp8_cache = true, .slices = 4, .slice_keys = 32, .stages = 3,
    .blocks_per_sm = 2};
inline constexpr DecodePolicy d256_fp8{
    .head_size = 256, .fp8_cache = true, .slices = 4, .slice_keys = 16, .stages = 3,
    .blocks_per_sm = 2};
// clang-format on

}  // namespace decode_policies
}  // namespace tw::cuda
