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

struct alignas(8) HalfChunk {
  std::uint32_t words[2];
};

struct ChunkPlace {
  int row;
  int chunk;
};

template <class Unit>
concept MatrixUnit = requires(typename Unit::template Accumulator<1, 64> sums, Chunk* chunks,
                              unsigned char* scratch) {
  typename Unit::Math;  // Exact enough for 16-bit inputs.
  // The threads of a warp, the side of a block of results, and the depth of one `dot`.
  { Unit::kLanes* Unit::kSide* Unit::kDepth } -> std::convertible_to<int>;
  // The most blocks of rows that a warp may own, and the fewest rows that may be streamed.
  { Unit::kMostRowBlocks* Unit::kFewestRows } -> std::convertible_to<int>;

  // The most that the resident parts of one row may take up in a warp's registers.
  { Unit::kResidentBytes } -> std::convertible_to<int>;
  // Whether they may be kept in the scratch instead.
  { Unit::kParksRows } -> std::convertible_to<bool>;

  // An accumulator is a fragment. The blocks along its rows are consecutive, and so are a lane's
  // eight elements of each 16 columns. These say where the lane's first element lies.
  { Unit::elements(sums, 0) } -> std::same_as<float*>;
  { Unit::first_row() + Unit::first_column() } -> std::same_as<int>;

  // A lane brings kChunks of each operand to `dot`: block += own streamed^T.
  { Unit::own_place(Unit::kChunks - 1) } -> std::same_as<ChunkPlace>;
  { Unit::streamed_place(0) } -> std::same_as<ChunkPlace>;
  Unit::arrange_own(chunks);  // Once, before they are used.
  Unit::template dot<Half>(Unit::elements(sums, 0), chunks, chunks);

  // block += weights streamed, for 16 streamed rows. load_columns takes address(row, chunk).
  Unit::template weigh<Half>(Unit::elements(sums, 0), Unit::to_weights(*chunks),
                             typename Unit::Columns{});

  { Unit::load_global(chunks, /*exists=*/true) } -> std::same_as<Chunk>;  // Or zeros.
  { Unit::load(scratch) } -> std::same_as<Chunk>;
  Unit::store(scratch, *chunks);
  { Unit::template pack<Half>(0, 0) } -> std::same_as<std::uint32_t>;
  // The high halves of two words, side by side.
  { Unit::high_halves(0, 0) } -> std::same_as<std::uint32_t>;
};

// Some cards can copy a chunk, or zeros, to the scratch with no trip through registers.
template <class Unit>
concept AsyncCopies = requires(unsigned char* scratch, const Chunk* source) {
  Unit::copy_async(scratch, source, /*exists=*/true);
  Unit::wait_for_copies();  // For all of this thread's.
  Unit::store(scratch, HalfChunk{});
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

  struct Floats {
    float at[kChunkColumns];
  };

  // With kKeepsInfinity, an infinity becomes the last term. That is multiplied only by the other
  // operand's first, so it meets no zero that is not a true one.
  template <bool kKeepsInfinity = false>
  TW_INLINE static Terms of(const Run<Element>& run) {
    if constexpr (kSplits) {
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
        const Pairs pairs = split<kKeepsInfinity>(eight[2 * w], eight[2 * w + 1]);
        TW_UNROLL
        for (int t = 0; t < kTerms; ++t) terms.at[t].words[w] = pairs.at[t];
      } else {
        terms.at[0].words[w] = Unit::template pack<Element>(eight[2 * w], eight[2 * w + 1]);
      }
    }
    return terms;
  }

 private:
  struct Pairs {
    std::uint32_t at[3];  // Each word has one term of two values.
  };

  // The first term is truncated, so it cannot overflow. The second is rounded, so the products that
  // are left out have no bias.
  template <bool kKeepsInfinity>
  TW_INLINE static Pairs split(float low, float high) {
    const auto is_infinite = [](float x) TW_LAMBDA {
      return kKeepsInfinity && std::fabs(x) == kInfinity<float>;
    };
    const auto bits = [](float x) TW_LAMBDA { return bit_cast<std::uint32_t>(x); };
    const auto high_half = [](std::uint32_t word)
                               TW_LAMBDA { return bit_cast<float>(word & 0xFFFF0000U); };
    float rest[]{is_infinite(low) ? 0 : low, is_infinite(high) ? 0 : high};
    const std::uint32_t first = Unit::high_halves(bits(rest[0]), bits(rest[1]));
    rest[0] -= high_half(bits(rest[0]));
    rest[1] -= high_half(bits(rest[1]));
    const std::uint32_t second = Unit::template pack<BFloat16>(rest[0], rest[1]);
    rest[0] = is_infinite(low) ? low : rest[0] - bit_cast<float>(second << 16);
    rest[1] = is_infinite(high) ? high : rest[1] - high_half(second);
    return {first, second, Unit::high_halves(bits(rest[0]), bits(rest[1]))};
  }
};

}  // namespace tw::kokkos
