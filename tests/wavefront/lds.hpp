// A workgroup's LDS, with a record of which waves have touched each word since the last barrier.
// So a race is found whatever order the waves happen to run in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

namespace wavefront {

class Lds {
 public:
  static constexpr std::size_t kCapacity = 64 << 10;

  // The same block each time. It starts as NaNs, and ASan watches its ends.
  void* storage(std::size_t bytes, std::size_t alignment);

  // Checks an access by a wave, and gives its offset in bytes. Throws Violation.
  int touch(int wave, const void* address, int bytes, bool is_write);

  void pass_barrier();

 private:
  struct History {
    std::uint32_t readers = 0;  // A bit for each wave.
    std::uint32_t writers = 0;
    bool initialised = false;
  };

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Free> memory_;
  std::vector<History> words_;
};

}  // namespace wavefront
