// Memory and timing on whichever device a test or benchmark runs.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <tilewise/tilewise.hpp>

namespace support {

// Uninitialised, and on the CPU untouched, so that a test can ask for many gigabytes.
class Buffer {
 public:
  Buffer() = default;
  Buffer(tilewise::Device device, std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  void write(std::size_t offset, const void* source, std::size_t bytes) const;
  // Waits for the device first.
  void read(std::size_t offset, void* destination, std::size_t bytes) const;

 private:
  tilewise::Device device_{};
  std::shared_ptr<std::byte> memory_;
};

// Times a call that enqueues on the stream it is given. On a GPU it is captured as a graph once,
// and each measurement is one replay between events, after L2 has been evicted.
class Stopwatch {
 public:
  Stopwatch(tilewise::Device device, const std::function<void(void* stream)>& call);

  [[nodiscard]] double seconds() const { return measure_(); }

 private:
  std::function<double()> measure_;
};

// Null on the CPU. Buffers wait for it.
std::shared_ptr<void> new_stream(tilewise::Device device);

// The first GPU that the library can use, or else the CPU.
tilewise::Device best_device();

}  // namespace support
