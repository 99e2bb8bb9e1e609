// Accesses to global memory. Where `exists` is false they touch nothing, and a read gives zeros.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

// Not the .nc form, which the compiler is free to move past a barrier.
TW_DEVICE uint4 load_global(const void* source, bool exists) {
  uint4 chunk{};
  asm volatile(
      "{\n.reg .pred exists;\nsetp.ne.b32 exists, %5, 0;\n"
      "@exists ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
      : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
      : "l"(source), "r"(int{exists})
      : "memory");
  return chunk;
}

// In C++, the compiler would merge the stores of two branches, and split them into words to do so.
TW_DEVICE void store_global(void* destination, uint4 chunk, bool exists) {
  asm volatile(
      "{\n.reg .pred exists;\nsetp.ne.b32 exists, %5, 0;\n"
      "@exists st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::"l"(destination),
      "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w), "r"(int{exists})
      : "memory");
}

TW_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}
TW_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// sm_80 and later: straight into shared memory, past the registers and L1.
TW_DEVICE void copy_async(std::uint32_t destination, const void* source, bool exists) {
  asm volatile(
      "{\n.reg .pred absent;\nsetp.eq.b32 absent, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent;\n}" ::"r"(destination),
      "l"(source), "r"(int{exists})
      : "memory");
}

// For a stream that goes on along its rows: L2 fetches 256 bytes, which DRAM delivers faster.
TW_DEVICE void copy_async_streaming(std::uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}

// copy_async for a chunk of which only the first `bytes` exist.
TW_DEVICE void copy_async(std::uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "r"(bytes)
               : "memory");
}

TW_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's committed groups of copies, apart from the latest few.
template <int kStillInFlight>
TW_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

}  // namespace tw::ptx
