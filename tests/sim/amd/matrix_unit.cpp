#include "sim/amd/matrix_unit.hpp"

#include <immintrin.h>

#include <array>
#include <cstring>

#include "sim/amd/layouts.hpp"
#include "sim/common/widen.hpp"

namespace sim::amd {
namespace {

using Eight = __m256;

// Converts eight elements to float, as the chip's matrix unit reads them.
class Widener {
 public:
  explicit Widener(tw::DType type) : type_(type) {}

  Eight operator()(const std::uint16_t* elements) const {
    __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(elements));
    if (flushes_) {
      const __m128i exponents =
          _mm_and_si128(bits, _mm_set1_epi16(type_ == tw::DType::kFloat16 ? 0x7C00 : 0x7F80));
      bits = _mm_andnot_si128(_mm_cmpeq_epi16(exponents, _mm_setzero_si128()), bits);
    }
    return widen_eight(type_, bits);
  }

 private:
  tw::DType type_;
  bool flushes_ = chip().flushes_subnormals;
};

template <class Layout>
void require_copies(std::span<const MatrixRegisters> lanes) {
  for (int i = 0; i < Layout::kSize; ++i) {
    const MatrixRegisters& copy = lanes[Layout::kSize + i];
    if (std::memcmp(lanes[i].a, copy.a, 2 * Layout::kElements) != 0 ||
        std::memcmp(lanes[i].b, copy.b, 2 * Layout::kElements) != 0) {
      throw Violation("the halves of a wave gave WMMA different operands");
    }
  }
}

// A lane's elements come in runs of four that are neighbours along K.
template <class Layout>
void collect(const void* registers, int group, std::uint16_t* row) {
  for (int e = 0; e < Layout::kElements; e += 4)
    std::memcpy(row + Layout::depth(group, e), static_cast<const std::uint16_t*>(registers) + e, 8);
}

template <class Layout>
void execute(Widener widen, std::span<const MatrixRegisters> lanes) {
  constexpr int kSize = Layout::kSize;
  constexpr int kDepth = Layout::kDepth;
  constexpr int kAccumulators = kSize * kSize / Layout::kLanes;
  constexpr bool kCopies = Layout::kElements == kDepth;
  if constexpr (kCopies) require_copies<Layout>(lanes);

  std::uint16_t a_bits[kSize][kDepth];
  std::uint16_t b_bits[kSize][kDepth];
  for (int group = 0; group < kDepth / Layout::kElements; ++group) {
    for (int i = 0; i < kSize; ++i) {
      collect<Layout>(lanes[group * kSize + i].a, group, a_bits[i]);
      collect<Layout>(lanes[group * kSize + i].b, group, b_bits[i]);
    }
  }

  // The rows of A take the order of the accumulator's registers: one group's, then the other's.
  std::array<int, kSize> rows{};
  for (int i = 0; i < kSize; ++i) rows[i] = Layout::row(i / kAccumulators, i % kAccumulators);
  if (planted().layout) std::swap(rows[kAccumulators + 2], rows[kAccumulators + 3]);
  std::uint32_t a_pairs[kDepth / 2][kSize];
  for (int i = 0; i < kSize; ++i) {
    for (int k = 0; k < kDepth; k += 2) std::memcpy(&a_pairs[k / 2][i], &a_bits[rows[i]][k], 4);
  }

  Eight a[kDepth][kSize / 8];
  float b[kSize][kDepth];
  for (int k = 0; k < kDepth; ++k) {
    std::uint16_t column[kSize];
    for (int i = 0; i < kSize; ++i) column[i] = a_pairs[k / 2][i] >> (k % 2 * 16);
    for (int i = 0; i < kSize; i += 8) a[k][i / 8] = widen(&column[i]);
  }
  for (int i = 0; i < kSize; ++i) {
    for (int k = 0; k < kDepth; k += 8) _mm256_storeu_ps(&b[i][k], widen(&b_bits[i][k]));
  }

  // Eight independent vector accumulators hide the latency of the host's FMA units.
  constexpr int kVectors = kSize / 8;
  for (int first = 0; first < kSize; first += 8 / kVectors) {
    Eight d[8]{};
    for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 8
      for (int n = 0; n < 8; ++n) d[n] += a[k][n % kVectors] * b[first + n / kVectors][k];
    }
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      const int place = n % kVectors * 8;
      float* c =
          lanes[place / kAccumulators * kSize + first + n / kVectors].c + place % kAccumulators;
      _mm256_storeu_ps(c, _mm256_loadu_ps(c) + d[n]);
    }
  }
}

}  // namespace

void execute_matrix(Family family, tw::DType type, std::span<const MatrixRegisters> lanes) {
  if (family != chip().family) throw Violation("a matrix instruction of another chip");
  const Widener widen(type);
  switch (family) {
    case Family::kCdna: execute<CdnaLayout>(widen, lanes); break;
    case Family::kRdna3: execute<Rdna3Layout>(widen, lanes); break;
    case Family::kRdna4: execute<Rdna4Layout>(widen, lanes); break;
  }
}

}  // namespace sim::amd
