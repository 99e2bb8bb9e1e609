#include "cuda/runtime/platform.hpp"

#include <utility>

#include "plan/error.hpp"

namespace tw {
namespace cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw Fault(Failure::kDevice, text("CUDA could not ", action, ": ", cudaGetErrorString(status)));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "reach its driver");
  if (function == nullptr) throw Fault(Failure::kDevice, text("the CUDA driver lacks ", name));
  return function;
}

namespace {

struct ContextFunctions {
  CUresult (*get)(CUcontext*);
  CUresult (*set)(CUcontext);
};

const ContextFunctions& current_context() {
  static const ContextFunctions functions{
      reinterpret_cast<CUresult (*)(CUcontext*)>(driver_function("cuCtxGetCurrent")),
      reinterpret_cast<CUresult (*)(CUcontext)>(driver_function("cuCtxSetCurrent"))};
  return functions;
}

DeviceCount count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {.count = count};
  static_cast<void>(cudaGetLastError());
  return {.error = cudaGetErrorString(status)};
}

Device describe_device(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the device");
  return {.type = DeviceType::kCuda,
          .index = index,
          .name = properties.name,
          .architecture = 10 * properties.major + properties.minor,
          .sm_count = properties.multiProcessorCount,
          .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin)};
}

void read_device(const Device& device, void* stream, const void* source, void* host,
                 std::size_t bytes) {
  const DeviceScope scope(device.index);
  auto* const queue = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(queue, &capture), "query the stream");
  if (capture != cudaStreamCaptureStatusNone) {
    reject("flags has TW_CHECK_LENGTHS, which synchronises, but the stream is being captured");
  }
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, queue), "read the lengths");
  check(cudaStreamSynchronize(queue), "read the lengths");
}

void resize(const Device& device, void*& memory, std::size_t bytes) {
  const DeviceScope scope(device.index);
  if (memory != nullptr) check(cudaFree(std::exchange(memory, nullptr)), "free a workspace");
  if (bytes != 0) check(cudaMalloc(&memory, bytes), "allocate a workspace");
}

void run_plan(const Plan& plan, const Problem& problem, const LaunchContext& context) {
  const DeviceScope scope(context.device.index);
  enqueue_launches(plan, problem, context);
}

}  // namespace

DeviceScope::DeviceScope(int index) {
  current_context().get(&previous_);
  check(cudaSetDevice(index), "select the device");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already found these functions.
DeviceScope::~DeviceScope() { current_context().set(previous_); }

void load_function(const void* function, int shared_bytes) {
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "load a kernel");
}

void load_backend(KernelTable kernels, const Device& device) {
  const DeviceScope scope(device.index);
  load_kernels(kernels, device);
}

std::optional<Refusal> refuse_device(const Device& device, int oldest, int newest) {
  if (device.type != DeviceType::kCuda) return Refusal{"needs a CUDA device"};
  if (device.architecture >= oldest && device.architecture <= newest) return std::nullopt;
  return Refusal{text("needs compute capability ", oldest / 10, ".", oldest % 10,
                      oldest == newest ? "" : " or later", "; ", device.name, " has ",
                      device.architecture / 10, ".", device.architecture % 10)};
}

}  // namespace cuda

extern const Platform kCudaPlatform{.count = cuda::count_devices,
                                    .describe = cuda::describe_device,
                                    .read = cuda::read_device,
                                    .resize = cuda::resize,
                                    .run = cuda::run_plan,
                                    .merge = cuda::launch_tasks,
                                    .append = cuda::launch_tasks,
                                    .clear = cuda::launch_tasks,
                                    .build_mask = cuda::launch_tasks,
                                    .count_mask = cuda::launch_tasks,
                                    .prepare = cuda::load_tasks};

}  // namespace tw
