// Stands in for backends/cuda/ptx/wgmma.cuh: the same functions, on the model.
#pragma once

#include <cstdint>

#include "core/numbers.hpp"
#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

template <class Element>
inline constexpr int kWgmmaK = 32 / sizeof(Element);

class Descriptor {
 public:
  Descriptor(std::uint32_t address, std::uint32_t panel_bytes)
      : low_((address >> 4 & 0x3FFF) | panel_bytes >> 4 << 16) {}

  [[nodiscard]] std::uint64_t at(std::uint32_t offset_bytes) const {
    return std::uint64_t{kHigh} << 32 | (low_ + (offset_bytes >> 4));
  }

  [[nodiscard]] Descriptor unhoisted() const { return *this; }

 private:
  static constexpr std::uint32_t kHigh = 1U << 30 | 1024 >> 4;
  std::uint32_t low_;
};

using sim::nvidia::wgmma_commit;
using sim::nvidia::wgmma_fence;

template <int kStillRunning>
void wgmma_wait() {
  sim::nvidia::wgmma_wait(kStillRunning);
}

template <class Register, int kCount>
void pin(Register (& /*registers*/)[kCount]) {}

template <class Element, bool kTransposeB, bool kTransposeA = false, int kCount>
void wgmma(float (&d)[kCount], std::uint64_t a, std::uint64_t b, bool accumulate) {
  static_assert(kCount % 4 == 0 && kCount <= 128);
  sim::nvidia::wgmma({kDTypeOf<Element>, 2 * kCount, a, b, kTransposeA, kTransposeB, accumulate}, d,
                     nullptr);
}

template <class Element, bool kTransposeB, bool kTransposeA = false, int kCount>
void wgmma(float (&d)[kCount], const Matrices& a, std::uint64_t b, bool accumulate) {
  static_assert(kCount % 4 == 0 && kCount <= 128);
  static_assert(!kTransposeA, "registers cannot be transposed");
  sim::nvidia::wgmma({kDTypeOf<Element>, 2 * kCount, 0, b, false, kTransposeB, accumulate}, d,
                     a.pairs);
}

}  // namespace tw::ptx
