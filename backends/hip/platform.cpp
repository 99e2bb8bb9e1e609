#include "hip/platform.hpp"

#include <hip/hip_runtime_api.h>

#include <charconv>
#include <string_view>

#include <utility>

#include "plan/error.hpp"

namespace tw {
namespace hip {
namespace {

// `action` completes "could not ...".
void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  static_cast<void>(hipGetLastError());
  throw Fault(Failure::kDevice, text("HIP could not ", action, ": ", hipGetErrorString(status)));
}

DeviceCount count_devices() {
  int count = 0;
  const hipError_t status = hipGetDeviceCount(&count);
  if (status == hipSuccess) return {.count = count};
  static_cast<void>(hipGetLastError());
  return {.error = hipGetErrorString(status)};
}

// "gfx90a:sramecc+:xnack-" is 0x90a.
int parse_architecture(std::string_view name) {
  int architecture = 0;
  if (name.starts_with("gfx")) {
    std::from_chars(name.data() + 3, name.data() + name.size(), architecture, 16);
  }
  return architecture;
}

Device describe_device(int index) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, index), "describe the device");
  return {.type = DeviceType::kHip,
          .index = index,
          .name = properties.name,
          .architecture = parse_architecture(properties.gcnArchName),
          .sm_count = properties.multiProcessorCount,
          .shared_bytes = static_cast<int>(properties.sharedMemPerBlock)};
}

void read_device(const Device& device, void* stream, const void* source, void* host,
                 std::size_t bytes) {
  const DeviceScope scope(device.index);
  auto* const queue = static_cast<hipStream_t>(stream);
  hipStreamCaptureStatus capture{};
  check(hipStreamIsCapturing(queue, &capture), "query the stream");
  if (capture != hipStreamCaptureStatusNone) {
    reject("flags has TW_CHECK_LENGTHS, which synchronises, but the stream is being captured");
  }
  check(hipMemcpyAsync(host, source, bytes, hipMemcpyDeviceToHost, queue), "read the lengths");
  check(hipStreamSynchronize(queue), "read the lengths");
}

void resize(const Device& device, void*& memory, std::size_t bytes) {
  const DeviceScope scope(device.index);
  if (memory != nullptr) check(hipFree(std::exchange(memory, nullptr)), "free a workspace");
  if (bytes != 0) check(hipMalloc(&memory, bytes), "allocate a workspace");
}

void run_plan(const Plan& plan, const Problem& problem, const LaunchContext& context) {
  const DeviceScope scope(context.device.index);
  enqueue_launches(plan, problem, context);
}

}  // namespace

DeviceScope::DeviceScope(int index) {
  check(hipGetDevice(&previous_), "find the current device");
  check(hipSetDevice(index), "select the device");
}

DeviceScope::~DeviceScope() { static_cast<void>(hipSetDevice(previous_)); }

void load_function(const void* function) {
  hipFuncAttributes attributes{};
  check(hipFuncGetAttributes(&attributes, function), "load a kernel");
}

void launch_in_slices(const void* function, void* arguments, unsigned& first_workgroup,
                      std::int64_t workgroups, int threads, const Device& device, void* stream) {
  int widest = 0;
  check(hipDeviceGetAttribute(&widest, hipDeviceAttributeMaxGridDimX, device.index),
        "describe the device");
  const auto slice = smaller<std::int64_t>(widest, UINT32_MAX / threads);
  for (std::int64_t first = 0; first < workgroups; first += slice) {
    first_workgroup = static_cast<unsigned>(first);
    const dim3 grid(static_cast<unsigned>(smaller(slice, workgroups - first)));
    check(hipLaunchKernel(function, grid, dim3(threads), &arguments, 0,
                          static_cast<hipStream_t>(stream)),
          "launch a kernel");
  }
}

}  // namespace hip

extern const Platform kHipPlatform{.count = hip::count_devices,
                                   .describe = hip::describe_device,
                                   .read = hip::read_device,
                                   .resize = hip::resize,
                                   .run = hip::run_plan,
                                   .merge = hip::launch_tasks,
                                   .append = hip::launch_tasks,
                                   .clear = hip::launch_tasks,
                                   .build_mask = hip::launch_tasks,
                                   .count_mask = hip::launch_tasks,
                                   .prepare = hip::load_tasks};

}  // namespace tw
