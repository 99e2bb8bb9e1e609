// The HIP backend's kernels compiled for the model, and the table of them.

#include <vector>

#include "hip/backward.cuh"
#include "hip/forward.cuh"
#include "small_kernels.inc"

namespace tw::hip {

KernelTable kernels() {
  static const std::vector<Kernel> kKernels{
#include "table_entries.inc"
  };
  static const auto kTable = [] {
    std::vector<const Kernel*> table;
    table.reserve(kKernels.size());
    for (const Kernel& kernel : kKernels) table.push_back(&kernel);
    return table;
  }();
  return kTable;
}

}  // namespace tw::hip
