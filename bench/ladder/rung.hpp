// The ladder's problem: dense fp16 tensors of shape (batch, length, heads, 64), with no mask.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

namespace ladder {

inline constexpr int kHeadSize = 64;

struct Operands {
  __half* q;
  __half* k;
  __half* v;
  __half* out;
  float* workspace;  // kHeadSize + 2 floats for each query, for the rung that needs them.
  int batch;
  int length;  // A multiple of 256.
  int heads;
};

}  // namespace ladder

// Each rung returns a cudaError_t.
#define LADDER_RUNG(name)                                                                       \
  extern "C" [[gnu::visibility("default")]] int ladder_##name(const ladder::Operands* operands, \
                                                              cudaStream_t stream)
