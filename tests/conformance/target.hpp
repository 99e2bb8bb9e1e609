// The backend under test, and what the contract says it must take.
#pragma once

#include <string>
#include <vector>

#include "support/oracle.hpp"

namespace conformance {

struct Target {
  std::string name;
  const char* backend;
  tilewise::Device device;
  int shared_memory_limit;
  std::vector<tw_dtype> supported_types;
  bool tuned;  // Takes only aligned rows, and head sizes that are multiples of 8 up to 256.
  // Most cases are small, and so on sm90 would never reach the persistent kernels.
  std::string avoided_kernels{};
  bool modelled = false;                          // A GPU that is simulated on the CPU.
  std::vector<tw_dtype> types = supported_types;  // To test. TILEWISE_TEST_TYPE narrows it to one.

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

// A Catch2 generator over the target's types.
tw_dtype each_type();

// Runs the problem (both passes, if it has `backward`), fetches its outputs and checks the bytes
// around them. Skips the test if a simulator was built without its kernel.
void run(support::Attention& attention);

// The same, then checks the result against the oracle.
void verify(support::Attention& attention);

// Checks results that are already downloaded against the oracle.
void check_results(const support::Attention& attention);

// Verifies a case that the target must take, or checks that it refuses one that it need not.
// If the case is skipped, the test goes on.
void conform(const support::Case& spec);

// The same for each of the target's types.
void conform_in_each_type(support::Case spec);

}  // namespace conformance
