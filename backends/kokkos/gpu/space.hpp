// A Kokkos execution space on the caller's device and stream.
#pragma once

#include <Kokkos_Core.hpp>
#include <map>
#include <mutex>

#include "kokkos/lifetime.hpp"
#include "plan/backend.hpp"
#include "plan/error.hpp"

// The two vendors' runtimes differ only in their prefix.
#ifdef KOKKOS_ENABLE_CUDA
#define TW_GPU(name) cuda##name
#else
#define TW_GPU(name) hip##name
#endif

namespace tw::kokkos {

using GpuSpace = Kokkos::DefaultExecutionSpace;
using Stream = TW_GPU(Stream_t);

#ifdef KOKKOS_ENABLE_CUDA
inline constexpr DeviceType kGpuType = DeviceType::kCuda;
#else
inline constexpr DeviceType kGpuType = DeviceType::kHip;
#endif

inline void check(TW_GPU(Error_t) status, const char* action) {
  if (status == TW_GPU(Success)) return;
  static_cast<void>(TW_GPU(GetLastError)());
  throw Fault(Failure::kDevice,
              text("kokkos could not ", action, ": ", TW_GPU(GetErrorString)(status)));
}

// Kokkos changes the current device and leaves it changed.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index) {
    check(TW_GPU(GetDevice)(&previous_), "find the current device");
    check(TW_GPU(SetDevice)(index), "select the device");
  }
  ~DeviceGuard() { static_cast<void>(TW_GPU(SetDevice)(previous_)); }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = 0;
};

template <int = 0>
__global__ void probe() {}

// Wrapping a stream allocates and synchronises, so each is wrapped once. The wrappers are never
// destroyed: that would touch streams that may be gone, and aborts once Kokkos has finished.
class GpuSpaces {
 public:
  // Calls launch(space), so that what it enqueues is ordered on `stream`.
  template <class Enqueue>
  static void run(int device, Stream stream, Enqueue launch) {
    static auto& all = *new GpuSpaces;
    const std::scoped_lock lock(all.mutex_);
    const DeviceGuard guard(device);
    TW_GPU(StreamCaptureStatus) capture{};
    check(TW_GPU(StreamIsCapturing)(stream, &capture), "query the stream");
    const bool capturing = capture != TW_GPU(StreamCaptureStatusNone);
    PerDevice& spaces = all.start(device, capturing);

    if (!capturing || spaces.by_stream.contains(stream)) {
      launch(spaces.by_stream.try_emplace(stream, stream).first->second);
    } else {
      // A new stream cannot be wrapped during capture, so the spare one joins the graph instead.
      order(stream, spaces.spare, spaces.event);
      launch(spaces.by_stream.at(spaces.spare));
      order(spaces.spare, stream, spaces.event);
    }
    check(TW_GPU(GetLastError)(), "launch a kernel");
  }

 private:
  struct PerDevice {
    std::map<Stream, GpuSpace> by_stream;
    Stream spare = nullptr;
    TW_GPU(Event_t) event = nullptr;
  };

  PerDevice& start(int device, bool capturing) {
    PerDevice& spaces = devices_[device];
    const bool first_use = spaces.by_stream.empty();
    if (first_use && capturing) {
      reject("stream is being captured, but kokkos has not started; call tw_context_prepare first");
    }
    if (first_use) {
      // Kokkos would abort on a card that it was not built for.
      TW_GPU(FuncAttributes) attributes{};
      check(TW_GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(probe<>)),
            "run on this card");
    }
    if (!ensure_running(device))
      throw Fault(Failure::kUnsupported, "kokkos: the program has finalised Kokkos");
    if (first_use) {
      // Before 4.6, not every backend can wrap a stream of another device than its own.
      if (KOKKOS_VERSION < 40600 && Kokkos::device_id() != device) {
        throw Fault(Failure::kUnsupported,
                    text("kokkos: this Kokkos serves only device ", Kokkos::device_id()));
      }
      check(TW_GPU(SetDevice)(device), "select the device");
      check(TW_GPU(StreamCreateWithFlags)(&spaces.spare, TW_GPU(StreamNonBlocking)),
            "create a stream");
      check(TW_GPU(EventCreateWithFlags)(&spaces.event, TW_GPU(EventDisableTiming)),
            "create an event");
      spaces.by_stream.try_emplace(spaces.spare, spaces.spare);
    }
    return spaces;
  }

  static void order(Stream before, Stream after, TW_GPU(Event_t) event) {
    check(TW_GPU(EventRecord)(event, before), "order two streams");
    check(TW_GPU(StreamWaitEvent)(after, event, 0), "order two streams");
  }

  std::mutex mutex_;
  std::map<int, PerDevice> devices_;
};

}  // namespace tw::kokkos
