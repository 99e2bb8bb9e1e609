#include "support/device.hpp"

#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <new>
#include <stdexcept>

#include "support/driver.hpp"

namespace support {
namespace {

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

Driver driver_of(tilewise::Device device) {
#ifdef TILEWISE_HAS_CUDA
  if (device.type == TW_CUDA) return cuda_driver(device.index);
#endif
#ifdef TILEWISE_HAS_HIP
  if (device.type == TW_HIP) return hip_driver(device.index);
#endif
  if (device.type != TW_CPU) throw std::runtime_error("this build cannot use that kind of device");
  return host_driver();
}

}  // namespace

Driver host_driver() { return {host::allocate, host::copy, host::timer}; }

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

std::shared_ptr<void> new_stream(tilewise::Device device) { return driver_of(device).stream(); }

tilewise::Device best_device() {
  for (const tw_device_type type : {TW_CUDA, TW_HIP}) {
    if (tw_device_count(type) > 0) return {type, 0};
  }
  return tilewise::cpu();
}

}  // namespace support
