// The tile product of operands in pairs (see pairs.hpp), on AVX-512's bf16 dot products.
#pragma once

#include <immintrin.h>

#include "kokkos/simd_product.hpp"
#include "kokkos/simd_shapes.hpp"

namespace tw::kokkos {

class VectorPairProduct {
 public:
  // result = a b, or with kAdds, result += a b.
  template <bool kAdds>
  static void multiply(Matrix<float> result, Matrix<float> a, Matrix<float> b, Extents size) {
    if constexpr (kAdds) {
      SimdProduct<float, Shape>::add(result, straight(a), b, size);
    } else {
      SimdProduct<float, Shape>::multiply(result, straight(a), b, size);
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
  using PairProduct = VectorPairProduct;
  static constexpr const char* kForwardName = "kokkos_forward_avx512_bf16";
  static constexpr const char* kBackwardName = "kokkos_backward_avx512_bf16";
};

}  // namespace tw::kokkos
