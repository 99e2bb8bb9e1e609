#include "cuda/common/platform.hpp"

#include "core/error.hpp"
#include "cuda/common/decode_grid.hpp"
#include "cuda/common/workspace.hpp"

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

constexpr std::int64_t kMostBlocks = std::int64_t{1} << 30;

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

int count_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());
  return 0;
}

Device describe_device(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the device");
  return {.type = DeviceType::kCuda,
          .index = index,
          .name = properties.name,
          .architecture = 10 * properties.major + properties.minor,
          .processors = properties.multiProcessorCount,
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

void load_kernels(KernelTable kernels, const Device& device) {
  const DeviceScope scope(device.index);
  for (const Kernel* kernel : kernels) {
    if (kernel->shared_bytes <= device.shared_bytes) kernel->load();
  }
  load_row_kernels();
  load_bias_kernels();
}

Verdict plan_kernel(KernelTable kernels, const Problem& problem, const Device& device,
                    bool takes_fp8) {
  if (auto refusal = refuse_untuned(problem, takes_fp8)) return *refusal;
  Verdict verdict = choose_kernel(kernels, problem, device);
  if (Plan* plan = std::get_if<Plan>(&verdict); plan != nullptr && problem.pass == Pass::kBackward)
    plan->workspace_bytes = Workspace(problem, *plan->kernel, nullptr).bytes();
  return verdict;
}

Verdict plan_with_decoding(KernelTable kernels, const Problem& problem, const Device& device,
                           Verdict (*plan_tiles)(const Problem&, const Device&)) {
  if (problem.pass == Pass::kBackward || refuse_untuned(problem))
    return plan_tiles(problem, device);
  const Verdict decoding = choose_kernel(kernels, problem, device, true);
  const bool fp8_cache = problem.kv_type != problem.type;
  const Plan* decoder = std::get_if<Plan>(&decoding);
  if (decoder == nullptr) return fp8_cache ? decoding : plan_tiles(problem, device);

  Plan plan{.name = decoder->name};
  if (problem.queries > kMostDecodedQueries) {
    const Verdict tiles = fp8_cache ? decoding : plan_tiles(problem, device);
    // A second launch is worth it for a serving batch, and needed where the route that a sequence
    // takes may not depend on the others.
    const bool mixed = (problem.packed_queries.starts || problem.q_lengths) &&
                       (problem.is_paged() || problem.batch_invariant);
    if (!mixed || std::holds_alternative<Refusal>(tiles)) return tiles;
    plan = std::get<Plan>(tiles);
  }
  plan.decoder = decoder->kernel;
  const DecodeGrid grid(problem, *plan.decoder, device, nullptr);
  if (grid.blocks > kMostBlocks || grid.rows > kMostBlocks)
    return Refusal{text("q has ", grid.rows, " rows to decode in ", grid.blocks,
                        " blocks; the limit is 2^30")};
  plan.workspace_bytes = larger(plan.workspace_bytes, grid.partials.bytes());
  return plan;
}

// Loading again costs a fraction of a microsecond, and is right even after cudaDeviceReset.
void launch_planned(const Problem& problem, const Plan& plan, const Launch& launch) {
  const DeviceScope scope(launch.device.index);
  const auto run = [&](const Kernel& kernel, const Problem& its_problem, const Plan& its_plan) {
    kernel.load();
    kernel.launch(its_problem, its_plan, launch);
  };
  if (plan.decoder == nullptr) return run(*plan.kernel, problem, plan);
  if (plan.kernel != nullptr) {
    Problem long_sequences = problem;
    long_sequences.left_to_decoding = kMostDecodedQueries;
    Plan tiles = plan;
    tiles.decoder = nullptr;
    run(*plan.kernel, long_sequences, tiles);
  }
  run(*plan.decoder, problem, plan);
}

std::optional<Refusal> refuse_device(const Device& device, int oldest, int newest) {
  if (device.type != DeviceType::kCuda) return Refusal{"needs a CUDA device"};
  if (device.architecture >= oldest && device.architecture <= newest) return std::nullopt;
  return Refusal{text("needs compute capability ", oldest / 10, ".", oldest % 10,
                      oldest == newest ? "" : " or later", "; ", device.name, " has ",
                      device.architecture / 10, ".", device.architecture % 10)};
}

}  // namespace cuda

extern const Platform kCudaPlatform{cuda::count_devices, cuda::describe_device, cuda::read_device,
                                    cuda::launch_tasks,  cuda::launch_tasks,    cuda::launch_tasks,
                                    cuda::load_tasks};

}  // namespace tw
