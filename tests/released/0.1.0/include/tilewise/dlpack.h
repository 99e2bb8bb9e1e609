/* DLPack tensors as tw_tensor. Header-only; the caller provides <dlpack/dlpack.h>. */
#ifndef TILEWISE_DLPACK_H
#define TILEWISE_DLPACK_H

#include <dlpack/dlpack.h>
#include <string.h> /* NOLINT(modernize-deprecated-headers) */
#include <tilewise/tilewise.h>

/* What Tilewise has no name for becomes -1, and the call that is given the tensor reports it. */
static inline tw_tensor tw_tensor_from_dlpack(const DLTensor* source) {
  /* Codes 6 (bool) and 10 (e4m3) are numbers here because older DLPack headers lack them. */
  static const int32_t kTypes[][3] = {{kDLFloat, 16, TW_FLOAT16}, {kDLBfloat, 16, TW_BFLOAT16},
                                      {kDLFloat, 32, TW_FLOAT32}, {kDLFloat, 64, TW_FLOAT64},
                                      {10, 8, TW_FLOAT8_E4M3},    {kDLInt, 32, TW_INT32},
                                      {kDLInt, 64, TW_INT64},     {6, 8, TW_BOOL}};
  tw_tensor tensor;
  memset(&tensor, 0, sizeof tensor);
  if (source->data) tensor.data = (char*)source->data + source->byte_offset;

  switch (source->device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost: tensor.device.type = TW_CPU; break;
    case kDLCUDA:
    case kDLCUDAManaged: tensor.device.type = TW_CUDA; break;
    case kDLROCM: tensor.device.type = TW_HIP; break;
    default: tensor.device.type = -1;
  }
  tensor.device.index = source->device.device_id;

  tensor.dtype = -1;
  /* NOLINTNEXTLINE(modernize-loop-convert): this header is C99. */
  for (size_t i = 0; i < sizeof kTypes / sizeof kTypes[0]; ++i) {
    if (source->dtype.code == kTypes[i][0] && source->dtype.bits == kTypes[i][1] &&
        source->dtype.lanes == 1) {
      tensor.dtype = kTypes[i][2];
    }
  }

  tensor.rank = source->ndim;
  if (tensor.rank > TW_MAX_RANK) return tensor;
  uint64_t dense = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = source->shape[axis];
    tensor.strides[axis] = source->strides ? source->strides[axis] : (int64_t)dense;
    dense *= (uint64_t)source->shape[axis];
  }
  return tensor;
}

#endif /* TILEWISE_DLPACK_H */
