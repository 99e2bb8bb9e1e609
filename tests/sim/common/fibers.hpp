// A stack for each lane, and a switch between them that costs about as much as a call.
#pragma once

#include <cstddef>
#include <vector>

namespace sim {

class Fibers {
 public:
  static constexpr int kCapacity = 1024;

  // Every fiber starts in `entry`, which must not return. The stacks are static, so only one
  // Fibers may exist at a time.
  Fibers(int count, void (*entry)());

  // From the host: runs a fiber, and returns when any fiber calls leave.
  void enter(int fiber);

  // From fiber `from`: switches to another fiber, or back to the host.
  void pass(int from, int to);
  void leave(int from);

 private:
  std::vector<void*> stack_pointers_;
  void* host_ = nullptr;
};

}  // namespace sim
