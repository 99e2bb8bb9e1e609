// The backend under test, and what the contract says it must take.
#pragma once

#include <vector>

#include "support/attention.hpp"

namespace conformance {

struct Target {
  const char* name;
  const char* backend;
  tilewise::Device device;
  int shared_memory_limit;
  std::vector<tw_dtype> types;
  bool tuned;  // Takes only aligned rows, and head sizes that are multiples of 8 up to 256.
  bool modelled = false;  // A GPU that the CPU plays lane by lane.

  [[nodiscard]] bool on_gpu() const { return device.type != TW_CPU; }
  // How large a test can afford to be here.
  [[nodiscard]] int size(int gpu, int cpu, int model) const {
    if (modelled) return model;
    return on_gpu() ? gpu : cpu;
  }
  [[nodiscard]] bool covers(const support::Case& spec) const;
};

const Target& target();
const tilewise::Context& context();
void* stream();

// Runs the problem (both passes, if it has `backward`), fetches its outputs and checks the bytes
// around them.
void run(support::Attention& attention);

// The same, then checks the result against the oracle.
void verify(support::Attention& attention);

// The check alone.
void check_results(const support::Attention& attention);

// Verifies a case that the target must take, or checks that it refuses one that it need not.
void conform(const support::Case& spec);

// The same for each of the target's types.
void conform_in_each_type(support::Case spec);

}  // namespace conformance
