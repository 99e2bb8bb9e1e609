// The GEMM of packed bf16 operands (see packed_bf16.hpp), on a matrix unit. `Unit` is AmxUnit, or
// in tests its twin.
#pragma once

#include "kokkos/cpu/simd_gemm.hpp"
#include "kokkos/cpu/simd_shapes.hpp"

namespace tw::kokkos {

template <class Unit>
class AmxGemm {
 public:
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

 private:
  static constexpr int kSide = 16;  // Of a tile register.

  // The registers: four accumulators, then two tiles of each operand.
  static constexpr int kA = 4;
  static constexpr int kB = 6;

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

template <class Unit>
struct Amx : Avx512 {
  using PackedGemm = AmxGemm<Unit>;
  static constexpr const char* kForwardName = "kokkos_forward_amx";
  static constexpr const char* kBackwardName = "kokkos_backward_amx";
  static constexpr int kVectors = 2;  // Blocks of 32 rows were measured to be 8% faster than 64.

  struct Claim {
    Claim() { Unit::configure(); }
    ~Claim() { Unit::release(); }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
  };
};

}  // namespace tw::kokkos
