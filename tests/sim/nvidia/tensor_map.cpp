#include "sim/nvidia/tensor_map.hpp"

#include <algorithm>
#include <cstring>

#include "sim/nvidia/settings.hpp"

namespace sim::nvidia {
namespace {

constexpr std::uint64_t kMark = 0x7E45'0123'4A90'0001;
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

int bytes_of(CUtensorMapDataType type) {
  if (type == CU_TENSOR_MAP_DATA_TYPE_UINT8) return 1;
  return type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 || type == CU_TENSOR_MAP_DATA_TYPE_UINT32 ? 4 : 2;
}

}  // namespace

TensorMap TensorMap::of(const CUtensorMap& opaque) {
  TensorMap map{};
  std::memcpy(&map, &opaque, sizeof map);
  if (map.mark != kMark) violate("a tensor map was never encoded");
  return map;
}

TensorMap::Run TensorMap::run(BoxCoord coord, int row) const {
  const std::int64_t first = std::max(coord.at[0], 0);
  const std::int64_t end = std::min(std::int64_t{coord.at[0]} + box[0], extents[0]);
  if (first >= end) return {};
  std::uint64_t offset = first * stride_bytes[0];
  for (int axis = 1; axis < kRank; row /= box[axis++]) {
    const std::int64_t index = std::int64_t{coord.at[axis]} + row % box[axis];
    if (index < 0 || index >= extents[axis]) return {};
    offset += index * stride_bytes[axis];
  }
  return {data + offset, static_cast<int>((first - coord.at[0]) * stride_bytes[0]),
          static_cast<int>((end - first) * stride_bytes[0])};
}

}  // namespace sim::nvidia

// It refuses what the driver's documentation rules out, and what the model lacks.
CUresult cuTensorMapEncodeTiled(CUtensorMap* opaque, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* extents,
                                const cuuint64_t* stride_bytes, const cuuint32_t* box,
                                const cuuint32_t* element_steps,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  using sim::nvidia::TensorMap;
  if (rank != TensorMap::kRank) return CUDA_ERROR_NOT_SUPPORTED;
  TensorMap map{.mark = sim::nvidia::kMark,
                .data = static_cast<std::byte*>(data),
                .swizzle_bytes = 16U << swizzle};
  bool valid = data != nullptr && reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  for (int axis = 0; axis < TensorMap::kRank; ++axis) {
    if (element_steps[axis] != 1) return CUDA_ERROR_NOT_SUPPORTED;
    map.extents[axis] = static_cast<std::int64_t>(extents[axis]);
    map.stride_bytes[axis] = axis == 0 ? sim::nvidia::bytes_of(type) : stride_bytes[axis - 1];
    map.box[axis] = static_cast<int>(box[axis]);
    valid &= extents[axis] >= 1 && extents[axis] <= 1ULL << 32;
    valid &= box[axis] >= 1 && box[axis] <= 256;
    valid &= axis == 0 || (map.stride_bytes[axis] % 16 == 0 && map.stride_bytes[axis] < 1ULL << 40);
  }
  const auto row_bytes = static_cast<unsigned>(map.row_bytes());
  if (!valid || row_bytes % 16 != 0) return CUDA_ERROR_INVALID_VALUE;
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && row_bytes != map.swizzle_bytes)
    return row_bytes > map.swizzle_bytes ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_NOT_SUPPORTED;
  std::memcpy(opaque, &map, sizeof map);
  return CUDA_SUCCESS;
}
