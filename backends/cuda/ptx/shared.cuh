// Shared-memory addresses, and matrix moves between shared memory and registers.
#pragma once

#include <cstdint>

#define TW_DEVICE __device__ __forceinline__

namespace tw::ptx {

// Four 8x8 matrices of 16-bit elements, spread over a warp: a 16x16 operand.
struct Matrices {
  std::uint32_t pairs[4];
};

// The block's dynamic shared memory.
template <class Layout>
TW_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return reinterpret_cast<Layout&>(memory);
}

TW_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// The thread's index, read anew. Whatever is computed from it is then not hoisted out of a loop,
// where it would take a register.
TW_DEVICE int fresh_thread_index() {
  int index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The same pointer, with its origin hidden. A constant that is added to it then stays an immediate.
template <class T>
TW_DEVICE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Lanes 8m to 8m+7 give the addresses of matrix m's rows.
TW_DEVICE Matrices load_matrices(std::uint32_t row_address) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
               : "r"(row_address)
               : "memory");
  return m;
}

TW_DEVICE Matrices load_matrices_transposed(std::uint32_t row_address) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
               : "r"(row_address)
               : "memory");
  return m;
}

// sm_90 and later.
TW_DEVICE void store_matrices(std::uint32_t row_address, const Matrices& m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(m.pairs[0]), "r"(m.pairs[1]), "r"(m.pairs[2]), "r"(m.pairs[3])
      : "memory");
}

TW_DEVICE uint4 load_shared(std::uint32_t address) {
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(address)
               : "memory");
  return chunk;
}

TW_DEVICE uint2 load_shared_pair(std::uint32_t address) {
  uint2 pair;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(pair.x), "=r"(pair.y)
               : "r"(address)
               : "memory");
  return pair;
}

TW_DEVICE void store_shared(std::uint32_t address, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x),
               "r"(chunk.y), "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

TW_DEVICE void store_shared(std::uint32_t address, uint2 pair) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(pair.x), "r"(pair.y)
               : "memory");
}

TW_DEVICE void store_shared(std::uint32_t address, std::uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

}  // namespace tw::ptx
