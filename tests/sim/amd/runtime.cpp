// A HIP runtime with one device, the model. Its memory is the host's, and a launch runs at once.

#include "sim/amd/runtime.hpp"

#include <hip/hip_runtime_api.h>

#include <cstring>
#include <string>

#include "sim/amd/chip.hpp"
#include "sim/amd/lds.hpp"
#include "sim/amd/workgroup.hpp"
#include "sim/common/last_error.hpp"
#include "support/driver.hpp"

using sim::fail;

namespace {

// Far shorter than a card's, so that ordinary tests are launched in several slices.
constexpr unsigned kMaxGridSize = 7;

hipError_t check_device(int index) {
  return index == 0 ? hipSuccess : fail(hipErrorInvalidValue, "no such device");
}

}  // namespace

support::Driver support::hip_driver(int /*index*/) { return host_driver(); }

hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t /*status*/) { return sim::last_error.c_str(); }

hipError_t hipGetDeviceCount(int* count) {
  *count = 1;
  return hipSuccess;
}

hipError_t hipGetDevice(int* index) {
  *index = 0;
  return hipSuccess;
}

hipError_t hipSetDevice(int index) { return check_device(index); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  *properties = {sim::amd::chip().name, sim::amd::chip().name, 2, sim::amd::Lds::kCapacity};
  return check_device(index);
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t /*attribute*/, int index) {
  *value = kMaxGridSize;
  return check_device(index);
}

hipError_t hipStreamIsCapturing(hipStream_t /*stream*/, hipStreamCaptureStatus* status) {
  *status = hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t /*stream*/) { return hipSuccess; }

hipError_t hipMalloc(void** memory, std::size_t bytes) {
  *memory = operator new(bytes);
  return hipSuccess;
}

hipError_t hipFree(void* memory) {
  operator delete(memory);
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* destination, const void* source, std::size_t bytes,
                          hipMemcpyKind /*kind*/, hipStream_t /*stream*/) {
  std::memcpy(destination, source, bytes);
  return hipSuccess;
}

hipError_t hipFuncGetAttributes(hipFuncAttributes* /*attributes*/, const void* function) {
  if (static_cast<const sim::amd::Function*>(function)->family == sim::amd::chip().family) {
    return hipSuccess;
  }
  return fail(hipErrorInvalidValue,
              std::string("this program has no code for ") + sim::amd::chip().name);
}

hipError_t hipLaunchKernel(const void* function, dim3 grid, dim3 workgroup, void** arguments,
                           std::size_t /*shared_bytes*/, hipStream_t /*stream*/) {
  if (const hipError_t status = hipFuncGetAttributes(nullptr, function)) return status;
  if (grid.x == 0 || grid.x > kMaxGridSize) return fail(hipErrorInvalidValue, "invalid grid size");
  try {
    for (unsigned index = 0; index < grid.x; ++index) {
      sim::amd::run_workgroup(index, static_cast<int>(workgroup.x), [&] {
        static_cast<const sim::amd::Function*>(function)->run(arguments[0]);
      });
    }
  } catch (const sim::Violation& violation) {
    return fail(hipErrorLaunchFailure, violation.what());
  }
  return hipSuccess;
}
