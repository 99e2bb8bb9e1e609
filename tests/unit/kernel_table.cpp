// Prints the CUDA kernels of this build as JSON, for ci/cuda_machine_code.py and the dashboard.
// They use dynamic shared memory, whose size a disassembler cannot see.

#include "plan/kernel.hpp"

#include <iostream>

// clang-format off
namespace tw::sm75 { KernelTable kernels(); }
namespace tw::sm80 { KernelTable kernels(); }
namespace tw::sm90 { KernelTable kernels(); }
// clang-format on

int main() {
  const char* separator = "[";
  for (const auto& [backend, kernels] : {std::pair{"sm75", tw::sm75::kernels()},
                                         {"sm80", tw::sm80::kernels()},
                                         {"sm90", tw::sm90::kernels()}}) {
    for (const tw::Kernel* kernel : kernels) {
      std::cout << separator << R"({"backend": ")" << backend << R"(", "kernel": ")" << kernel->name
                << R"(", "shared_bytes": )" << kernel->shared_bytes << R"(, "query_tile": )"
                << kernel->query_tile << R"(, "key_tile": )" << kernel->key_tile << '}';
      separator = ",\n ";
    }
  }
  std::cout << "]\n";
}
