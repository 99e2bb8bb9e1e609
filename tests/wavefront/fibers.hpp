// A stack for each lane, and a switch between them that costs about as much as a call.
#pragma once

#include <cstddef>
#include <vector>

namespace wavefront {

class Fibers {
 public:
  static constexpr int kMost = 1024;

  // Each will start in `entry`, which must not return. One set exists at a time.
  Fibers(int count, void (*entry)());

  // From the host: runs a fiber, and returns when any fiber calls leave.
  void enter(int fiber);

  void pass(int from, int to);
  void leave(int from);

 private:
  std::vector<void*> stack_pointers_;
  void* host_ = nullptr;
};

}  // namespace wavefront
