#include "wavefront/matrix_unit.hpp"

#include <array>
#include <cstring>
#include <vector>

#include "wavefront/layouts.hpp"

namespace wavefront {
namespace {

// The value of every bit pattern, as the chip's matrix unit reads it.
template <class Element>
const std::vector<float>& values_of() {
  static const std::vector<float> values = [] {
    constexpr unsigned kExponent = std::is_same_v<Element, tw::Half> ? 0x7C00 : 0x7F80;
    std::vector<float> table(1 << 16);
    for (unsigned bits = 0; bits < table.size(); ++bits) {
      const bool flushed = chip().flushes_subnormals && (bits & kExponent) == 0;
      table[bits] = flushed ? 0 : tw::widen(Element{static_cast<std::uint16_t>(bits)});
    }
    return table;
  }();
  return values;
}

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

template <class Layout>
void execute(const std::vector<float>& values, std::span<const MatrixRegisters> lanes) {
  constexpr int kSize = Layout::kSize;
  constexpr bool kCopies = Layout::kElements == Layout::kDepth;
  if constexpr (kCopies) require_copies<Layout>(lanes);

  float a[Layout::kDepth][kSize];
  float b[Layout::kDepth][kSize];
  for (int lane = 0; lane < (kCopies ? kSize : Layout::kLanes); ++lane) {
    std::uint16_t bits[2][Layout::kElements];
    std::memcpy(bits[0], lanes[lane].a, sizeof bits[0]);
    std::memcpy(bits[1], lanes[lane].b, sizeof bits[1]);
    for (int e = 0; e < Layout::kElements; ++e) {
      a[Layout::depth(lane / kSize, e)][lane % kSize] = values[bits[0][e]];
      b[Layout::depth(lane / kSize, e)][lane % kSize] = values[bits[1][e]];
    }
  }

  const bool sabotaged = sabotage().layout;
  for (int column = 0; column < kSize; ++column) {
    std::array<float, kSize> d{};
    for (int k = 0; k < Layout::kDepth; ++k) {
      for (int row = 0; row < kSize; ++row) d[row] += a[k][row] * b[k][column];
    }
    if (sabotaged) std::swap(d[Layout::row(1, 2)], d[Layout::row(1, 3)]);
    for (int group = 0; group < Layout::kLanes / kSize; ++group) {
      float* c = lanes[group * kSize + column].c;
      for (int r = 0; r < kSize * kSize / Layout::kLanes; ++r) c[r] += d[Layout::row(group, r)];
    }
  }
}

}  // namespace

void execute_matrix(Family family, tw::DType type, std::span<const MatrixRegisters> lanes) {
  if (family != chip().family) throw Violation("a matrix instruction of another chip");
  const std::vector<float>& values =
      type == tw::DType::kFloat16 ? values_of<tw::Half>() : values_of<tw::BFloat16>();
  switch (family) {
    case Family::kCdna: execute<CdnaLayout>(values, lanes); break;
    case Family::kRdna3: execute<Rdna3Layout>(values, lanes); break;
    case Family::kRdna4: execute<Rdna4Layout>(values, lanes); break;
  }
}

}  // namespace wavefront
