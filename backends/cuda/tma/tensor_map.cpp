#include "cuda/tma/tensor_map.hpp"

#include <array>

#include "cuda/runtime/platform.hpp"
#include "cuda/tile/shared_tile.hpp"
#include "plan/error.hpp"

namespace tw::sm90 {
namespace {

CUtensorMap encode(const View& view, DType type, const std::array<int, 4>& extents, int box_rows) {
  static const auto encode_tiled = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      cuda::driver_function("cuTensorMapEncodeTiled"));
  const int element_bytes = bytes_of(type);
  const auto wide = [](std::int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array shape{wide(extents[0]), wide(extents[1]), wide(extents[2]), wide(extents[3])};
  const std::array stride_bytes{wide(view.row_stride * element_bytes),
                                wide(view.head_stride * element_bytes),
                                wide(view.batch_stride * element_bytes)};
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(cuda::kPanelRowBytes / element_bytes),
                                      static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> element_steps{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode_tiled(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
      view.data, shape.data(), stride_bytes.data(), box.data(), element_steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Fault(Failure::kDevice,
                text("CUDA could not encode a tensor map: driver error ", int{status}));
  }
  return map;
}

}  // namespace

CUtensorMap query_map(const Problem& problem, const View& view, DType type, int columns,
                      int box_rows) {
  return encode(view, type, {columns, problem.packed_queries.rows, problem.heads, problem.batch},
                box_rows);
}

CUtensorMap key_map(const Problem& problem, const View& view, int columns, int box_rows) {
  const int rows = problem.packed_keys.rows;
  const int batch = problem.is_paged() ? problem.paging.pages : problem.batch;
  // A map cannot be empty. With no keys every box lies outside it, so any address will do.
  if (rows == 0 || batch == 0)
    return encode({problem.q.data}, problem.kv_type, {columns, 1, 1, 1}, box_rows);
  return encode(view, problem.kv_type, {columns, rows, problem.kv_heads, batch}, box_rows);
}

}  // namespace tw::sm90
