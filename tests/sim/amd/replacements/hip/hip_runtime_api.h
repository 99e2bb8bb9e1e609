// Stands in for as much of HIP's runtime as backends/hip uses. runtime.cpp implements it.
#pragma once

#include <cstddef>
#include <cstdint>

enum hipError_t : std::uint8_t { hipSuccess, hipErrorInvalidValue, hipErrorLaunchFailure };
enum hipStreamCaptureStatus : std::uint8_t { hipStreamCaptureStatusNone };
enum hipMemcpyKind : std::uint8_t { hipMemcpyDeviceToHost };
enum hipDeviceAttribute_t : std::uint8_t { hipDeviceAttributeMaxGridDimX };

using hipStream_t = struct ihipStream_t*;

struct hipFuncAttributes {};

struct hipDeviceProp_t {
  const char* name;
  const char* gcnArchName;
  int multiProcessorCount;
  std::size_t sharedMemPerBlock;
};

struct dim3 {
  explicit dim3(unsigned width) : x(width) {}
  unsigned x;
};

hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t status);

hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDevice(int* index);
hipError_t hipSetDevice(int index);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index);
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int index);

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipMalloc(void** memory, std::size_t bytes);
hipError_t hipFree(void* memory);
hipError_t hipMemcpyAsync(void* destination, const void* source, std::size_t bytes,
                          hipMemcpyKind kind, hipStream_t stream);

hipError_t hipFuncGetAttributes(hipFuncAttributes* attributes, const void* function);
hipError_t hipLaunchKernel(const void* function, dim3 grid, dim3 workgroup, void** arguments,
                           std::size_t shared_bytes, hipStream_t stream);
