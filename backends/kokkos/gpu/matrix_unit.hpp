// What the common algorithm asks of a vendor's matrix cores, and how any element type reaches them.
//
// A warp owns kSide rows of a GEMM, which it holds in registers. The other operand streams past in
// the team's scratch. The vendors' own layers are cuda/common/matrix_unit.cuh and
// hip/common/matrix_unit.cuh.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <type_traits>

#include "core/numbers.hpp"

namespace tw::kokkos {

// Eight 16-bit elements: the widest load, and the unit in which operands move.
inline constexpr int kChunkColumns = 8;
struct alignas(16) Chunk {
  std::uint32_t words[4];
};

struct ChunkPlace {
  int row;
  int chunk;
};

template <class Unit>
concept MatrixUnit =
    requires(typename Unit::template Accumulator<64> sums, Chunk* chunks, unsigned char* scratch) {
      typename Unit::Math;  // Exact enough for 16-bit inputs.
      // The threads of a warp, the side of a block of results, and the depth of one `dot`.
      { Unit::kLanes* Unit::kSide* Unit::kDepth } -> std::convertible_to<int>;
      // The most scratch that Kokkos grants a team, and the fewest rows that may be streamed at a
      // time.
      { Unit::kScratchBytes* Unit::kFewestRows } -> std::convertible_to<int>;

      // An accumulator is a fragment. Its blocks are consecutive, and so are a lane's eight
      // elements of each 16 columns. These say where the lane's first element lies.
      { Unit::elements(sums) } -> std::same_as<float*>;
      { Unit::first_row() + Unit::first_column() } -> std::same_as<int>;

      // A lane brings kChunks of each operand to `dot`: block += own streamed^T.
      { Unit::own_place(Unit::kChunks - 1) } -> std::same_as<ChunkPlace>;
      { Unit::streamed_place(0) } -> std::same_as<ChunkPlace>;
      Unit::template dot<Half>(Unit::elements(sums), chunks, chunks);

      // block += weights streamed, for 16 streamed rows. load_columns takes address(row, chunk).
      Unit::template weigh<Half>(Unit::elements(sums), Unit::to_weights(*chunks),
                                 typename Unit::Columns{});

      { Unit::load_global(chunks, /*exists=*/true) } -> std::same_as<Chunk>;  // Or zeros.
      { Unit::load(scratch) } -> std::same_as<Chunk>;
      Unit::store(scratch, *chunks);
      { Unit::template pack<Half>(0, 0) } -> std::same_as<std::uint32_t>;
      // The high halves of two words, side by side.
      { Unit::high_halves(0, 0) } -> std::same_as<std::uint32_t>;
    };

// Eight elements, as they lie in a tensor.
template <class Element>
struct Run {
  Chunk chunks[sizeof(Element) / 2];
};

// A 16-bit type goes to the matrix cores as it is. An fp32 value is the exact sum of three bf16
// terms, which have its range. Of the nine products of two such values, three are below its
// precision, and six are computed.
template <MatrixUnit Unit, class Element>
struct Splitting {
  static constexpr bool kSplits = std::is_same_v<Element, float>;
  static constexpr int kTerms = kSplits ? 3 : 1;
  using Term = std::conditional_t<kSplits, BFloat16, Element>;

  struct Terms {
    Chunk at[kTerms];  // The largest first.
  };

  // With kKeepsInfinity, an infinity becomes the last term. That is multiplied only by the other
  // operand's first, so it meets no zero that is not a true one.
  template <bool kKeepsInfinity = false>
  TW_INLINE static Terms of(const Run<Element>& run) {
    if constexpr (kSplits) {
      struct Floats {
        float at[kChunkColumns];
      };
      return of<kKeepsInfinity>(bit_cast<Floats>(run).at);
    } else {
      return {run.chunks[0]};
    }
  }

  // From eight floats, which a 16-bit type rounds.
  template <bool kKeepsInfinity = false>
  TW_INLINE static Terms of(const float* eight) {
    Terms terms;
    TW_UNROLL
    for (int w = 0; w < 4; ++w) {
      if constexpr (kSplits) {
        const Three low = split<kKeepsInfinity>(eight[2 * w]);
        const Three high = split<kKeepsInfinity>(eight[2 * w + 1]);
        TW_UNROLL
        for (int t = 0; t < kTerms; ++t)
          terms.at[t].words[w] = Unit::high_halves(low.at[t], high.at[t]);
      } else {
        terms.at[0].words[w] = Unit::template pack<Element>(eight[2 * w], eight[2 * w + 1]);
      }
    }
    return terms;
  }

  // Adds multiply(sums, a, b) to a block, over the pairs of terms that count. Matrix cores truncate
  // their sums. So the small products come first, from zero, and ordinary cores add the result.
  template <int kElements, class Multiply>
  TW_INLINE static void add_products(float* block, Multiply multiply) {
    if constexpr (kSplits) {
      float sums[kElements] = {};
      TW_UNROLL
      for (int order = kTerms - 1; order >= 0; --order) {
        TW_UNROLL
        for (int a = 0; a <= order; ++a) multiply(sums, a, order - a);
      }
      TW_UNROLL
      for (int i = 0; i < kElements; ++i) block[i] += sums[i];
    } else {
      multiply(block, 0, 0);
    }
  }

 private:
  struct Three {
    std::uint32_t at[3];  // Each term is the high half of a word.
  };

  // The first term is truncated, so it cannot overflow. The second is rounded, so the products that
  // are left out have no bias.
  template <bool kKeepsInfinity>
  TW_INLINE static Three split(float x) {
    constexpr std::uint32_t kHigh = 0xFFFF0000U;
    const bool is_infinite = kKeepsInfinity && std::fabs(x) == kInfinity<float>;
    const float finite = is_infinite ? 0 : x;
    const std::uint32_t first = bit_cast<std::uint32_t>(finite) & kHigh;
    const float rest = finite - bit_cast<float>(first);
    const std::uint32_t second = (bit_cast<std::uint32_t>(rest) + 0x8000U) & kHigh;
    return {first, second,
            bit_cast<std::uint32_t>(is_infinite ? x : rest - bit_cast<float>(second))};
  }
};

}  // namespace tw::kokkos
