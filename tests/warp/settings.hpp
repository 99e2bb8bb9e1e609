// The card that the model plays, and what the environment may change.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "core/error.hpp"

namespace warp {

inline constexpr int kLanes = 32;
inline constexpr int kMostWarps = 32;
inline constexpr int kProcessors = 2;  // Few, so that a persistent block takes many jobs.
inline constexpr int kSharedCapacity = 227 * 1024;

// Faults that the tests must notice, from TILEWISE_MODEL_FAULT.
enum class Sabotage : std::uint8_t {
  kNone,
  kLayout,    // The halves of an accumulator trade rows.
  kBarrier,   // Each warp skips its second __syncthreads.
  kMBarrier,  // A wait on an mbarrier does not wait for copies.
  kWait,      // A wait for groups of cp.async or wgmma leaves one more running.
  kFence,     // fence.proxy.async does nothing.
};

extern const Sabotage sabotage;

// Below `bound`. Every choice of order comes from here, and so from TILEWISE_MODEL_SEED.
unsigned random_below(std::size_t bound);

// A kernel did something whose outcome on a card is undefined.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

// Throws a Violation that also says which thread is running, and where in the source it is.
[[noreturn]] void throw_violation(const std::string& reason);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void violate(Parts... parts) {
  throw_violation(tw::text(parts...));
}

}  // namespace warp
