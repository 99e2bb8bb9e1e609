// The GEMM of packed bf16 operands (see packed_bf16.hpp), on AVX-512's bf16 dot products.
#pragma once

#include <immintrin.h>

#include "kokkos/cpu/simd_gemm.hpp"
#include "kokkos/cpu/simd_shapes.hpp"

namespace tw::kokkos {

class Bf16DotGemm {
 public:
  // result = a b, or with kAdds, result += a b.
  template <bool kAdds>
  static void multiply(Matrix<float> result, Matrix<float> a, Matrix<float> b, Extents size) {
    if constexpr (kAdds) {
      SimdGemm<float, Shape>::add(result, straight(a), b, size);
    } else {
      SimdGemm<float, Shape>::multiply(result, straight(a), b, size);
    }
  }

 private:
  struct Shape : SimdShape<64, 4> {
    [[gnu::target("avx512f,avx512bf16")]] static void multiply_add(__m512& sum, float a,
                                                                   const __m512& b) {
      sum = _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(_mm512_set1_ps(a)),
                             reinterpret_cast<__m512bh>(b));
    }

    template <class Body>
    [[gnu::target("avx512f,avx512bf16"), gnu::noinline, gnu::flatten]] static void run(Body body) {
      body();
    }
  };
};

struct Avx512Bf16 : Avx512 {
  using PackedGemm = Bf16DotGemm;
  static constexpr const char* kForwardName = "kokkos_forward_avx512_bf16";
  static constexpr const char* kBackwardName = "kokkos_backward_avx512_bf16";
};

}  // namespace tw::kokkos
