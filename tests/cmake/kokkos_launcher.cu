// One type's kernels under Kokkos's launcher. ci/kokkos5 compiles this for CUDA and for HIP.

#include "kokkos/gpu/launcher.cuh"
#include "kokkos/gpu/table.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "cuda/common/matrix_unit.cuh"
using Unit = tw::cuda::MatrixUnit;
#else
#include "hip/common/matrix_unit.cuh"
using Unit = tw::hip::MatrixUnit;
#endif

tw::KernelTable kernels() {
  return tw::kokkos::GpuTable<tw::kokkos::Launcher<void>, tw::Half>::on_matrix_cores<Unit>();
}
