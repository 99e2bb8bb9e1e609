// What the classes of device.hpp need from each kind of device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace support {

struct Driver {
  std::shared_ptr<std::byte> (*allocate)(std::size_t bytes);
  void (*copy)(void* destination, const void* source, std::size_t bytes);
  std::function<double()> (*timer)(const std::function<void(void*)>& call);
  std::shared_ptr<void> (*stream)() = [] { return std::shared_ptr<void>(); };
};

Driver host_driver();

// These also make the device current.
Driver cuda_driver(int index);
Driver hip_driver(int index);

}  // namespace support
