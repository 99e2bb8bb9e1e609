// A CUDA runtime with one device, the model. Its memory is the host's, and a launch runs at once.

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <new>
#include <span>
#include <string_view>

#include "sim/common/last_error.hpp"
#include "sim/nvidia/scheduler.hpp"
#include "sim/nvidia/settings.hpp"
#include "support/driver.hpp"

using sim::fail;

namespace {

constexpr std::size_t kDefaultSharedLimit = 48 * 1024;

std::map<const void*, std::size_t> shared_limits;

cudaError_t check_device(int index) {
  return index == 0 ? cudaSuccess : fail(cudaErrorInvalidValue, "no such device");
}

CUresult get_context(CUcontext* context) {
  *context = nullptr;
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext /*context*/) { return CUDA_SUCCESS; }

// Aligned as cudaMalloc's is, and full of NaN. The host's driver maps the very large ones.
std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  if (bytes >= std::size_t{1} << 30) return support::host_driver().allocate(bytes);
  static constexpr std::align_val_t kAlignment{256};
  auto* memory = static_cast<std::byte*>(operator new(bytes, kAlignment));
  std::memset(memory, 0xFF, bytes);
  return {memory, [](std::byte* allocated) { operator delete(allocated, kAlignment); }};
}

}  // namespace

support::Driver support::cuda_driver(int /*index*/) {
  Driver driver = host_driver();
  driver.allocate = allocate;
  return driver;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*status*/) { return sim::last_error.c_str(); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) { return check_device(index); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  *properties = {"the warp model", 9, 0, sim::nvidia::kSms, sim::nvidia::kSharedCapacity};
  return check_device(index);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned /*flags*/) {
  const std::map<std::string_view, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)}};
  *function = functions.contains(name) ? functions.at(name) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  *memory = operator new(bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  operator delete(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, std::size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t /*stream*/) {
  std::memcpy(destination, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* destination, int value, std::size_t bytes,
                            cudaStream_t /*stream*/) {
  std::memset(destination, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute /*attribute*/, int value) {
  if (value < 0 || value > sim::nvidia::kSharedCapacity)
    return fail(cudaErrorInvalidValue, tw::text("no block can have ", value, " shared bytes"));
  shared_limits[function] = value;
  return cudaSuccess;
}

cudaError_t sim::nvidia::launch(const cudaLaunchConfig_t& config, const void* function,
                                void (*call)(const void* closure), const void* closure) {
  const auto limit = shared_limits.find(function);
  if (config.dynamicSmemBytes >
      (limit == shared_limits.end() ? kDefaultSharedLimit : limit->second))
    return fail(cudaErrorInvalidValue, "the kernel was not allowed that much shared memory");
  const bool overlaps = std::ranges::any_of(
      std::span(config.attrs, config.numAttrs), [](const cudaLaunchAttribute& attribute) {
        return attribute.val.programmaticStreamSerializationAllowed != 0;
      });
  try {
    run_grid({config.gridDim, config.blockDim, static_cast<int>(config.dynamicSmemBytes), overlaps},
             [&] { call(closure); });
  } catch (const Violation& violation) {
    return fail(cudaErrorLaunchFailure, violation.what());
  }
  return cudaSuccess;
}
