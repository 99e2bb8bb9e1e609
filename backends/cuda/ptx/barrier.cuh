// sm_90's barriers and fences, and its reallocation of registers between warpgroups.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

// A phase completes when the set number of threads have arrived and all expected bytes have landed.
class MBarrier {
 public:
  TW_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  TW_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival for the whole of a converged warp. Racecheck does not take it to follow the other
  // lanes' accesses to shared memory, so where they have any, each lane calls arrive() instead.
  TW_DEVICE void warp_arrive() {
    asm volatile(
        "{\n.reg .pred elected;\nelect.sync _|elected, 0xffffffff;\n"
        "@elected mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(address())
        : "memory");
  }

  // This thread's arrival, which takes place when all its cp.async copies so far have landed.
  TW_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  TW_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase of this parity. On a new barrier, parity 1 passes at once.
  TW_DEVICE void wait(std::uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  [[nodiscard]] TW_DEVICE std::uint32_t address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

// Named barriers. Number 0 is __syncthreads. All the warps that wait together must do so at the
// same place in the code.
TW_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// For warps that wait together at different places, as those of different roles do.
TW_DEVICE void barrier_sync_unaligned(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

TW_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's ordinary shared-memory accesses with those of TMA and wgmma.
TW_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of a converged warp, in a way that lets the compiler keep uniform registers.
TW_DEVICE bool elect_one() {
  std::uint32_t elected = 0;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
TW_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TW_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Programmatic dependent launch: lets the next kernel in the stream start, if it was launched to
// overlap this one. Before sm_90 this and the wait below do nothing, so any kernel can call them.
TW_DEVICE void start_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In that next kernel: waits until this one has finished and its writes are visible.
TW_DEVICE void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace tw::ptx
