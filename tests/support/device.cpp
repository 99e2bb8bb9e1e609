#include "support/device.hpp"

#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <new>
#include <stdexcept>

#ifdef TILEWISE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace support {
namespace {

// What the classes of this file need from each kind of device.
struct Driver {
  std::shared_ptr<std::byte> (*allocate)(std::size_t bytes);
  void (*copy)(void* destination, const void* source, std::size_t bytes);
  std::function<double()> (*timer)(const std::function<void(void*)>& call);
};

namespace host {

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  // Small buffers come from the heap, where ASan watches their ends.
  if (bytes < std::size_t{1} << 30) {
    return {new std::byte[bytes], [](const std::byte* memory) { delete[] memory; }};
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(memory), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

void copy(void* destination, const void* source, std::size_t bytes) {
  std::memcpy(destination, source, bytes);
}

std::function<double()> timer(const std::function<void(void*)>& call) {
  return [call] {
    const auto start = std::chrono::steady_clock::now();
    call(nullptr);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
}

}  // namespace host

#ifdef TILEWISE_HAS_CUDA
namespace cuda {

void check(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Handle, class Create>
auto owned(Create create, cudaError_t (*destroy)(Handle*)) {
  Handle* handle = nullptr;
  check(create(&handle));
  return std::shared_ptr<Handle>(handle, destroy);
}

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  return std::static_pointer_cast<std::byte>(
      owned([&](void** memory) { return cudaMalloc(memory, bytes); }, cudaFree));
}

void copy(void* destination, const void* source, std::size_t bytes) {
  check(cudaDeviceSynchronize());
  check(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault));
}

std::function<double()> timer(const std::function<void(void*)>& call) {
  constexpr std::size_t kMoreThanL2 = std::size_t{256} << 20;
  const auto stream = owned(cudaStreamCreate, cudaStreamDestroy);
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  call(stream.get());
  const auto graph = owned([&](cudaGraph_t* g) { return cudaStreamEndCapture(stream.get(), g); },
                           cudaGraphDestroy);
  const auto replay =
      owned([&](cudaGraphExec_t* g) { return cudaGraphInstantiate(g, graph.get(), 0); },
            cudaGraphExecDestroy);
  return [stream, replay, filler = allocate(kMoreThanL2),
          start = owned(cudaEventCreate, cudaEventDestroy),
          stop = owned(cudaEventCreate, cudaEventDestroy)] {
    check(cudaMemsetAsync(filler.get(), 0, kMoreThanL2, stream.get()));
    check(cudaEventRecord(start.get(), stream.get()));
    check(cudaGraphLaunch(replay.get(), stream.get()));
    check(cudaEventRecord(stop.get(), stream.get()));
    check(cudaEventSynchronize(stop.get()));
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
    return milliseconds / 1e3;
  };
}

}  // namespace cuda
#endif

Driver driver_of(tilewise::Device device) {
#ifdef TILEWISE_HAS_CUDA
  if (device.type == TW_CUDA) {
    cuda::check(cudaSetDevice(device.index));
    return {cuda::allocate, cuda::copy, cuda::timer};
  }
#endif
  if (device.type != TW_CPU) throw std::runtime_error("this build cannot use that kind of device");
  return {host::allocate, host::copy, host::timer};
}

}  // namespace

Buffer::Buffer(tilewise::Device device, std::size_t bytes)
    : device_(device), memory_(driver_of(device).allocate(bytes)) {}

void Buffer::write(std::size_t offset, const void* source, std::size_t bytes) const {
  driver_of(device_).copy(data() + offset, source, bytes);
}

void Buffer::read(std::size_t offset, void* destination, std::size_t bytes) const {
  driver_of(device_).copy(destination, data() + offset, bytes);
}

Stopwatch::Stopwatch(tilewise::Device device, const std::function<void(void*)>& call)
    : measure_(driver_of(device).timer(call)) {}

tilewise::Device best_device() {
  for (const tw_device_type type : {TW_CUDA, TW_HIP}) {
    if (tw_device_count(type) > 0) return {type, 0};
  }
  return tilewise::cpu();
}

}  // namespace support
