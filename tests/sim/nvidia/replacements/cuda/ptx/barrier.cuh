// Stands in for backends/cuda/ptx/barrier.cuh: the same functions, on the model.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace tw::ptx {

class MBarrier {
 public:
  void init(int arrivals) { sim::nvidia::mbarrier_init(address(), arrivals); }
  void arrive() { sim::nvidia::mbarrier_arrive(address(), 0); }
  void warp_arrive() {
    if (sim::nvidia::elect()) arrive();
  }
  void arrive_after_copies() { sim::nvidia::arrive_after_copies(address()); }
  void arrive_expecting(int bytes) { sim::nvidia::mbarrier_arrive(address(), bytes); }
  void wait(std::uint32_t parity) { sim::nvidia::mbarrier_wait(address(), parity); }

  [[nodiscard]] std::uint32_t address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

inline void barrier_sync(int id, int threads, sim::nvidia::Place place = {}) {
  sim::nvidia::named_barrier(id, threads, true, place);
}
inline void barrier_sync_unaligned(int id, int threads) {
  sim::nvidia::named_barrier(id, threads, true);
}
inline void barrier_arrive(int id, int threads) { sim::nvidia::named_barrier(id, threads, false); }

using sim::nvidia::fence_async_proxy;

inline bool elect_one() { return sim::nvidia::elect(); }

template <int kRegisters>
void shrink_registers() {
  sim::nvidia::set_registers(kRegisters);
}

template <int kRegisters>
void grow_registers() {
  sim::nvidia::set_registers(kRegisters);
}

inline void start_next_grid() {}

using sim::nvidia::wait_for_previous_grid;

}  // namespace tw::ptx
