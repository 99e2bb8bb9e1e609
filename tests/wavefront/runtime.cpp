// A HIP runtime with one device, the model. Its memory is the host's, and a launch runs at once.

#include "wavefront/runtime.hpp"

#include <hip/hip_runtime_api.h>

#include <cstring>
#include <string>

#include "support/driver.hpp"
#include "wavefront/chip.hpp"
#include "wavefront/lds.hpp"
#include "wavefront/workgroup.hpp"

namespace {

// Far shorter than a card's, so that ordinary tests are launched in several slices.
constexpr unsigned kWidestGrid = 7;

std::string last_failure;

hipError_t fail(hipError_t status, std::string reason) {
  last_failure = std::move(reason);
  return status;
}

hipError_t check_device(int index) {
  return index == 0 ? hipSuccess : fail(hipErrorInvalidValue, "no such device");
}

}  // namespace

support::Driver support::hip_driver(int /*index*/) { return host_driver(); }

hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t /*status*/) { return last_failure.c_str(); }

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
  *properties = {"the wavefront model", wavefront::chip().name, 2, wavefront::Lds::kCapacity};
  return check_device(index);
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t /*attribute*/, int index) {
  *value = kWidestGrid;
  return check_device(index);
}

hipError_t hipStreamIsCapturing(hipStream_t /*stream*/, hipStreamCaptureStatus* status) {
  *status = hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t /*stream*/) { return hipSuccess; }

hipError_t hipMemcpyAsync(void* destination, const void* source, std::size_t bytes,
                          hipMemcpyKind /*kind*/, hipStream_t /*stream*/) {
  std::memcpy(destination, source, bytes);
  return hipSuccess;
}

hipError_t hipFuncGetAttributes(hipFuncAttributes* /*attributes*/, const void* function) {
  if (static_cast<const wavefront::Function*>(function)->family == wavefront::chip().family) {
    return hipSuccess;
  }
  return fail(hipErrorInvalidValue,
              std::string("this program has no code for ") + wavefront::chip().name);
}

hipError_t hipLaunchKernel(const void* function, dim3 grid, dim3 workgroup, void** arguments,
                           std::size_t /*shared_bytes*/, hipStream_t /*stream*/) {
  if (const hipError_t status = hipFuncGetAttributes(nullptr, function)) return status;
  if (grid.x == 0 || grid.x > kWidestGrid) return fail(hipErrorInvalidValue, "invalid grid size");
  try {
    for (unsigned index = 0; index < grid.x; ++index) {
      wavefront::run_workgroup(index, static_cast<int>(workgroup.x), [&] {
        static_cast<const wavefront::Function*>(function)->run(arguments[0]);
      });
    }
  } catch (const wavefront::Violation& violation) {
    return fail(hipErrorLaunchFailure, violation.what());
  }
  return hipSuccess;
}
