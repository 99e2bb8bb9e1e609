// The tile product on a matrix unit, and the forms that its operands take.
//
// An operand's float is really two bf16 values that are neighbours in the sum. `Unit` is AmxUnit,
// or in tests its twin.
#pragma once

#include <immintrin.h>

#include "kokkos/simd_product.hpp"

namespace tw::kokkos {

template <class Unit>
class AmxProduct {
 public:
  static constexpr int kSide = 16;  // Of a tile register.

  // result = a b, or with kAdds, result += a b. Every extent is rounded up to whole tiles.
  template <bool kAdds>
  static void multiply(Matrix<float> result, Matrix<float> a, Matrix<float> b, Extents size) {
    const auto strip = [&]<int kDown>(int line) TW_LAMBDA {
      int column = 0;
      for (; size.columns - column > kSide; column += 2 * kSide) {
        square<kAdds, kDown, 2>(result.from(line, column), a.from(line), b.from(0, column),
                                size.depth);
      }
      if (column < size.columns) {
        square<kAdds, kDown, 1>(result.from(line, column), a.from(line), b.from(0, column),
                                size.depth);
      }
    };
    int line = 0;
    for (; size.lines - line > kSide; line += 2 * kSide) strip.template operator()<2>(line);
    if (line < size.lines) strip.template operator()<1>(line);
  }

  // Rounds an even number of lines to bf16, for a sum over lines. It can work in place.
  [[gnu::target("avx512bw,avx512bf16")]] static void pair_lines(Matrix<float> to,
                                                                Matrix<float> from, int lines,
                                                                int columns) {
    using Halves [[gnu::vector_size(64)]] = std::uint16_t;
    constexpr Halves kInTurns{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                              8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    for (int line = 0; line < lines; line += 2) {
      for (int c = 0; c < columns; c += kSide) {
        const __m512i both = narrow_both(from[line] + c, from[line + 1] + c);
        _mm512_store_si512(to[line / 2] + c,
                           _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(kInTurns), both));
      }
    }
  }

  // Likewise for a sum over columns, of which there are a multiple of 32.
  [[gnu::target("avx512bw,avx512bf16")]] static void pair_columns(Matrix<float> to,
                                                                  Matrix<float> from, int lines,
                                                                  int columns) {
    for (int line = 0; line < lines; ++line) {
      for (int c = 0; c < columns; c += 2 * kSide)
        _mm512_store_si512(to[line] + c / 2, narrow_both(from[line] + c, from[line] + c + kSide));
    }
  }

 private:
  // The registers: four sums, then two tiles of each operand.
  static constexpr int kA = 4;
  static constexpr int kB = 6;

  [[gnu::target("avx512bw,avx512bf16")]] TW_INLINE static __m512i narrow_both(const float* low,
                                                                              const float* high) {
    return reinterpret_cast<__m512i>(
        _mm512_cvtne2ps_pbh(_mm512_load_ps(high), _mm512_load_ps(low)));
  }

  TW_INLINE static std::ptrdiff_t pitch_bytes(Matrix<float> matrix) {
    return std::ptrdiff_t{matrix.pitch} * std::ptrdiff_t{sizeof(float)};
  }

  template <int kTile>
  TW_INLINE static void load(Matrix<float> from) {
    Unit::template load<kTile>(from.data, pitch_bytes(from));
  }

  // Up to two by two tiles of the result. An operand is loaded just before its first use.
  template <bool kAdds, int kDown, int kAcross>
  TW_INLINE static void square(Matrix<float> result, Matrix<float> a, Matrix<float> b, int depth) {
    const auto for_each_sum = [](auto visit) TW_LAMBDA {
      [&]<int... kSum>(std::integer_sequence<int, kSum...>) TW_LAMBDA {
        (visit.template operator()<kSum, kSum / kAcross, kSum % kAcross>(), ...);
      }(std::make_integer_sequence<int, kDown * kAcross>{});
    };
    for_each_sum([&]<int kSum, int kI, int kJ>() TW_LAMBDA {
      if constexpr (kAdds) {
        load<kSum>(result.from(kI * kSide, kJ * kSide));
      } else {
        Unit::template clear<kSum>();
      }
    });
    for (int k = 0; k < depth; k += kSide) {
      for_each_sum([&]<int kSum, int kI, int kJ>() TW_LAMBDA {
        if constexpr (kJ == 0) load<kA + kI>(a.from(kI * kSide, k));
        if constexpr (kI == 0) load<kB + kJ>(b.from(k, kJ * kSide));
        Unit::template multiply_add<kSum, kA + kI, kB + kJ>();
      });
    }
    for_each_sum([&]<int kSum, int kI, int kJ>() TW_LAMBDA {
      Unit::template store<kSum>(result.from(kI * kSide, kJ * kSide).data, pitch_bytes(result));
    });
  }
};

}  // namespace tw::kokkos
