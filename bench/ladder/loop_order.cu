// FlashAttention-1 and FlashAttention-2 on ordinary cores, with a thread for each query. They do
// the same arithmetic, and differ only in which loop is outside.

#include <cmath>

#include "rung.hpp"

namespace ladder {
namespace {

constexpr int kThreads = 256;
constexpr int kKeyTile = 64;

__device__ __half* row_of(__half* tensor, const Operands& p, int batch_head, int row) {
  const long batch = batch_head / p.heads;
  return tensor + ((batch * p.length + row) * p.heads + batch_head % p.heads) * kHeadSize;
}

struct alignas(16) KeyTile {
  float k[kKeyTile][kHeadSize];
  float v[kKeyTile][kHeadSize];

  __device__ void load(const Operands& p, int batch_head, int first_key) {
    __syncthreads();  // Nobody still reads the tile before.
    for (int i = static_cast<int>(threadIdx.x); i < kKeyTile * kHeadSize; i += kThreads) {
      const int key = i / kHeadSize;
      const int d = i % kHeadSize;
      k[key][d] = row_of(p.k, p, batch_head, first_key + key)[d];
      v[key][d] = row_of(p.v, p, batch_head, first_key + key)[d];
    }
    __syncthreads();  // This one is whole.
  }
};

struct Query {
  float q[kHeadSize];
  float out[kHeadSize] = {};
  float max = -INFINITY;
  float sum = 0;

  __device__ explicit Query(const __half* row) {
    struct alignas(16) Row {
      __half at[kHeadSize];
    };
    const Row copy = *reinterpret_cast<const Row*>(row);
#pragma unroll
    for (int d = 0; d < kHeadSize; ++d) q[d] = static_cast<float>(copy.at[d]) * rsqrtf(kHeadSize);
  }

  // Online softmax, eight keys at a time.
  __device__ void absorb(const KeyTile& tile) {
    constexpr int kStep = 8;
#pragma unroll 1
    for (int first = 0; first < kKeyTile; first += kStep) {
      float scores[kStep] = {};
      const float old_max = max;
#pragma unroll
      for (int d = 0; d < kHeadSize; ++d) {
#pragma unroll
        for (int j = 0; j < kStep; ++j) scores[j] += q[d] * tile.k[first + j][d];
      }
#pragma unroll
      for (int j = 0; j < kStep; ++j) max = fmaxf(max, scores[j]);
      const float rescale = __expf(old_max - max);
      sum *= rescale;
#pragma unroll
      for (int d = 0; d < kHeadSize; ++d) out[d] *= rescale;
#pragma unroll
      for (int j = 0; j < kStep; ++j) {
        const float weight = __expf(scores[j] - max);
        sum += weight;
#pragma unroll
        for (int d = 0; d < kHeadSize; ++d) out[d] += weight * tile.v[first + j][d];
      }
    }
  }

  // Calls move(register, memory) for each part of the running state.
  template <class Move>
  __device__ void exchange(float* state, int stride, Move move) {
    move(max, state[0]);
    move(sum, state[stride]);
#pragma unroll
    for (int d = 0; d < kHeadSize; ++d) move(out[d], state[(d + 2) * stride]);
  }

  __device__ void store(__half* row) const {
#pragma unroll
    for (int d = 0; d < kHeadSize; ++d) row[d] = __fdividef(out[d], sum);
  }
};

// Keys outside. A key tile is read once, but every query's running output makes a round trip
// through global memory for each tile; and a head cannot be split between blocks.
__global__ void __launch_bounds__(kThreads, 1) keys_outside(Operands p) {
  __shared__ KeyTile tile;
  const int batch_head = static_cast<int>(blockIdx.x);
  float* states = p.workspace + long{batch_head} * p.length * (kHeadSize + 2);
  for (int first_key = 0; first_key < p.length; first_key += kKeyTile) {
    tile.load(p, batch_head, first_key);
    for (int row = static_cast<int>(threadIdx.x); row < p.length; row += kThreads) {
      Query query(row_of(p.q, p, batch_head, row));
      if (first_key > 0)
        query.exchange(states + row, p.length, [](float& mine, float saved) { mine = saved; });
      query.absorb(tile);
      if (first_key + kKeyTile < p.length) {
        query.exchange(states + row, p.length, [](float mine, float& saved) { saved = mine; });
      } else {
        query.store(row_of(p.out, p, batch_head, row));
      }
    }
  }
}

// Queries outside. The running output stays in registers, and each query tile is its own block.
__global__ void __launch_bounds__(kThreads, 1) queries_outside(Operands p) {
  __shared__ KeyTile tile;
  const int batch_head = static_cast<int>(blockIdx.y);
  const int row = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  Query query(row_of(p.q, p, batch_head, row));
  for (int first_key = 0; first_key < p.length; first_key += kKeyTile) {
    tile.load(p, batch_head, first_key);
    query.absorb(tile);
  }
  query.store(row_of(p.out, p, batch_head, row));
}

}  // namespace

LADDER_RUNG(fa1) {
  keys_outside<<<operands->batch * operands->heads, kThreads, 0, stream>>>(*operands);
  return cudaGetLastError();
}

LADDER_RUNG(fa2) {
  const dim3 grid(operands->length / kThreads, operands->batch * operands->heads);
  queries_outside<<<grid, kThreads, 0, stream>>>(*operands);
  return cudaGetLastError();
}

}  // namespace ladder
