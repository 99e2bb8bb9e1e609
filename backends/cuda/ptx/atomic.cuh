// What blocks say to each other through global memory.
#pragma once

#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

// An atomic addition that returns nothing, and so does not wait.
TW_DEVICE void add_global(float* sum, float term) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(term) : "memory");
}

// Returns when the counter has reached this value, and sees all that was done before it got there.
TW_DEVICE void wait_for_count(const unsigned* counter, unsigned value) {
  for (;;) {
    unsigned found = 0;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(found) : "l"(counter) : "memory");
    if (found >= value) return;
  }
}

TW_DEVICE void raise_count(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace tw::ptx
