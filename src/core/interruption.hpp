// Lets the caller cancel a long CPU call, through tw_context_options::should_stop. Host only.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace tw {

// The state of one call. The entry point creates it, the backend's threads poll it, and the entry
// point returns TW_INTERRUPTED if it was triggered. So a backend only has to stop early.
class Interruption {
 public:
  using Callback = std::int32_t (*)(void* data);

  Interruption(Callback should_stop, void* data) : should_stop_(should_stop), data_(data) {}

  // Whether to abandon the remaining work. Any thread may poll, and once true it stays true. Only
  // the thread that made the call runs the callback, so that thread must be one of the pollers.
  [[nodiscard]] bool poll() {
    if (triggered() || !is_caller()) return triggered();
    if (Clock::now() < next_callback_) return false;
    triggered_.store(should_stop_(data_) != 0, std::memory_order_relaxed);
    next_callback_ = Clock::now() + kInterval;
    return triggered();
  }

  [[nodiscard]] bool is_caller() const { return std::this_thread::get_id() == caller_; }
  [[nodiscard]] bool triggered() const { return triggered_.load(std::memory_order_relaxed); }

 private:
  using Clock = std::chrono::steady_clock;

  // The callback may be slow: Python's waits up to 5 ms for the GIL. A short call never runs it.
  static constexpr std::chrono::milliseconds kInterval{100};

  Callback should_stop_;
  void* data_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_callback_ = Clock::now() + kInterval;
  std::atomic<bool> triggered_ = false;
};

}  // namespace tw
