// The backend's table, with every one of its kernels compiled for the model.

#include <array>

#include "hip/backward.cuh"
#include "hip/bias_gradient.hip"
#include "hip/forward.cuh"
#include "hip/gather.hip"
#include "hip/sink_gradient.hip"
#include "hip/tasks.hip"

namespace tw::hip {

KernelTable kernels() {
  static const std::array kKernels{
#include "kernels.inc"
  };
  static const auto kTable = [] {
    std::array<const Kernel*, kKernels.size()> table{};
    for (std::size_t i = 0; i < table.size(); ++i) table.at(i) = &kKernels.at(i);
    return table;
  }();
  return kTable;
}

}  // namespace tw::hip
