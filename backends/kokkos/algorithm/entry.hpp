// What every table entry of the common algorithm declares, on any execution space.
#pragma once

#include "plan/kernel.hpp"

namespace tw::kokkos {

inline constexpr int kLargestHead = 576;

inline constexpr Features kEveryInput = kSameTypeCache | kFp8Cache | kPagedCache | kBlockMasks;
inline constexpr Features kDecoding = kDecode | kTopK;

// Returns use(Element{}) for the type of q.
template <class Use>
auto with_element(DType type, Use use) {
  switch (type) {
    case DType::kFloat16: return use(Half{});
    case DType::kBFloat16: return use(BFloat16{});
    case DType::kFloat32: return use(float{});
    default: return use(double{});
  }
}

}  // namespace tw::kokkos
