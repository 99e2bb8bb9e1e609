// The GPU that the model simulates, and the settings that come from the environment.
#pragma once

#include <cstdint>

#include "plan/error.hpp"
#include "sim/common/faults.hpp"

namespace sim::nvidia {

inline constexpr int kLanes = 32;
inline constexpr int kMaxWarps = 32;
inline constexpr int kSms = 2;  // Few, so that a persistent block takes many tiles.
inline constexpr int kSharedCapacity = 227 * 1024;

// What TILEWISE_MODEL_FAULT can break in the model. The tests must notice each of these.
enum class Fault : std::uint8_t {
  kNone,
  kLayout,    // Rows 0 to 7 of an accumulator are swapped with rows 8 to 15.
  kBarrier,   // Each warp skips its second __syncthreads.
  kMBarrier,  // A wait on an mbarrier does not wait for copies.
  kWait,      // A wait for groups of cp.async or wgmma leaves one more running.
  kFence,     // fence.proxy.async does nothing.
};

extern const Fault planted;

// A random number below `bound`. All scheduling choices use it, so TILEWISE_MODEL_SEED fixes them.
unsigned random_below(std::size_t bound);

// Throws a Violation that also says which thread is running, and where in the source it is.
[[noreturn]] void throw_violation(const std::string& reason);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void violate(Parts... parts) {
  throw_violation(tw::text(parts...));
}

}  // namespace sim::nvidia
