#include "support/sums.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

// AVX2 by itself has no fused multiply-add, so both copies of a function give the same bits.
#if defined(__x86_64__) && defined(__GLIBC__)
#define WITH_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WITH_WIDE_VECTORS
#endif

namespace support::reference {
namespace {

WITH_WIDE_VECTORS Dot dot_in_fp64(Span a, Span b) {
  using Four [[gnu::vector_size(4 * sizeof(double))]] = double;
  std::array<Four, 2> sums{};
  std::array<Four, 2> terms{};
  std::size_t i = 0;
  while (i + 8 <= a.size()) {
    for (std::size_t half = 0; half < 2; ++half, i += 4) {
      Four x;
      Four y;
      std::memcpy(&x, &a[i], sizeof x);
      std::memcpy(&y, &b[i], sizeof y);
      x *= y;
      sums[half] += x;
      terms[half] += Four{std::abs(x[0]), std::abs(x[1]), std::abs(x[2]), std::abs(x[3])};
    }
  }
  const Four sum = sums[0] + sums[1];
  const Four term = terms[0] + terms[1];
  Dot result{(sum[0] + sum[2]) + (sum[1] + sum[3]), (term[0] + term[2]) + (term[1] + term[3])};
  for (; i < a.size(); ++i) {
    result.value += a[i] * b[i];
    result.terms += std::abs(a[i] * b[i]);
  }
  return result;
}

WITH_WIDE_VECTORS void add_in_fp64(double* sums, double factor, double* magnitudes, double size,
                                   Span x) {
  for (std::size_t c = 0; c < x.size(); ++c) {
    const double element = x[c];
    sums[c] += factor * element;
    magnitudes[c] += size * std::abs(element);
  }
}

}  // namespace

template <class Sum>
Dot dot(Span a, Span b) {
  Dot result = dot_in_fp64(a, b);
  if constexpr (!std::is_same_v<Sum, double>) {
    Sum sum = 0;
    for (std::size_t i = 0; i < a.size(); ++i)
      sum += static_cast<Sum>(a[i]) * static_cast<Sum>(b[i]);
    result.value = static_cast<double>(sum);
  }
  return result;
}

template <class Sum>
void add_multiple(Sum* sums, double factor, double* magnitudes, double size, Span x) {
  if constexpr (std::is_same_v<Sum, double>) {
    add_in_fp64(sums, factor, magnitudes, size, x);
  } else {
    for (std::size_t c = 0; c < x.size(); ++c)
      sums[c] += static_cast<Sum>(factor) * static_cast<Sum>(x[c]);
    for (std::size_t c = 0; c < x.size(); ++c) magnitudes[c] += size * std::abs(x[c]);
  }
}

template Dot dot<float>(Span, Span);
template Dot dot<double>(Span, Span);
template Dot dot<long double>(Span, Span);
template void add_multiple(float*, double, double*, double, Span);
template void add_multiple(double*, double, double*, double, Span);
template void add_multiple(long double*, double, double*, double, Span);

}  // namespace support::reference
