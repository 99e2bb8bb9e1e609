// The vocabulary that the kernels share with the instructions beneath them.
#pragma once

#include <cstdint>

namespace tw::hip {

// Chips of one family have the same matrix instruction and wave size.
enum class Family : std::uint8_t { kCdna, kRdna3, kRdna4 };

template <class T, int kCount>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

// Consecutive registers of one lane.
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::Type;

using Word = std::uint32_t;

template <int kCount>
using Words = Vector<Word, kCount>;

// Eight 16-bit elements: the widest load, and the unit in which the kernels move everything.
using Chunk = Words<4>;
inline constexpr int kChunkColumns = 8;

}  // namespace tw::hip
