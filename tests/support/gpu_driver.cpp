// The driver for CUDA or for HIP, whose runtimes differ only in prefix. Compiled once for each.

#include <new>
#include <stdexcept>

#include "support/driver.hpp"

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#else
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#endif

namespace support {
namespace {

void check(GPU(Error_t) status) {
  if (status == GPU(ErrorMemoryAllocation)) throw std::bad_alloc();
  if (status != GPU(Success)) throw std::runtime_error(GPU(GetErrorString)(status));
}

template <class Handle, class Create>
auto owned(Create create, GPU(Error_t) (*destroy)(Handle*)) {
  Handle* handle = nullptr;
  check(create(&handle));
  return std::shared_ptr<Handle>(handle, [destroy](Handle* h) { static_cast<void>(destroy(h)); });
}

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  return std::static_pointer_cast<std::byte>(
      owned([&](void** memory) { return GPU(Malloc)(memory, bytes); }, GPU(Free)));
}

void copy(void* destination, const void* source, std::size_t bytes) {
  check(GPU(DeviceSynchronize)());
  check(GPU(Memcpy)(destination, source, bytes, GPU(MemcpyDefault)));
}

std::function<double()> timer(const std::function<void(void*)>& call) {
  constexpr std::size_t kMoreThanL2 = std::size_t{256} << 20;
  const auto stream = owned(GPU(StreamCreate), GPU(StreamDestroy));
  check(GPU(StreamBeginCapture)(stream.get(), GPU(StreamCaptureModeGlobal)));
  call(stream.get());
  const auto graph = owned([&](GPU(Graph_t) * g) { return GPU(StreamEndCapture)(stream.get(), g); },
                           GPU(GraphDestroy));
  const auto replay =
      owned([&](GPU(GraphExec_t) * g) { return GPU(GraphInstantiateWithFlags)(g, graph.get(), 0); },
            GPU(GraphExecDestroy));
  return [stream, replay, filler = allocate(kMoreThanL2),
          start = owned(GPU(EventCreate), GPU(EventDestroy)),
          stop = owned(GPU(EventCreate), GPU(EventDestroy))] {
    check(GPU(MemsetAsync)(filler.get(), 0, kMoreThanL2, stream.get()));
    check(GPU(EventRecord)(start.get(), stream.get()));
    check(GPU(GraphLaunch)(replay.get(), stream.get()));
    check(GPU(EventRecord)(stop.get(), stream.get()));
    check(GPU(EventSynchronize)(stop.get()));
    float milliseconds = 0;
    check(GPU(EventElapsedTime)(&milliseconds, start.get(), stop.get()));
    return milliseconds / 1e3;
  };
}

}  // namespace

Driver GPU(_driver)(int index) {
  check(GPU(SetDevice)(index));
  return {allocate, copy, timer,
          []() -> std::shared_ptr<void> { return owned(GPU(StreamCreate), GPU(StreamDestroy)); }};
}

}  // namespace support
