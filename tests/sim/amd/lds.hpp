// A workgroup's LDS, with a record of which waves have touched each word since the last barrier.
// So a race is found whatever order the waves happen to run in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <vector>

namespace sim::amd {

class Lds {
 public:
  static constexpr std::size_t kCapacity = 64 << 10;

  // Every call returns the same allocation. It starts as NaNs, and ASan checks its bounds.
  void* storage(std::size_t bytes, std::size_t alignment);

  struct Access {
    const void* address;
    int bytes;
    bool is_write;
  };

  // Checks an access by a wave, and gives its offset in bytes. Throws Violation.
  int touch(int wave, const Access& access) {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(access.address) -
                                  reinterpret_cast<std::uintptr_t>(memory_.get());
    const auto bytes = static_cast<std::size_t>(access.bytes);
    if (offset / 4 + bytes / 4 > readers_.size())
      reject(wave, access.is_write, offset, ", which is out of bounds");
    if ((offset & (bytes - 1)) != 0) reject(wave, access.is_write, offset, ", which is misaligned");
    // The commonest access gets a constant count, so that its loops vectorise.
    if (bytes == 16 && !access.is_write) {
      record(wave, false, offset, 4);
    } else {
      record(wave, access.is_write, offset, bytes / 4);
    }
    return static_cast<int>(offset);
  }

  void pass_barrier();

 private:
  using Waves = std::uint32_t;  // A bit for each wave.

  [[gnu::always_inline]] void record(int wave, bool is_write, std::size_t offset,
                                     std::size_t words) {
    const Waves self = 1U << wave;
    const Waves* const writers = writers_.data() + offset / 4;
    const Waves* const others = (is_write ? readers_ : unwritten_).data() + offset / 4;
    Waves conflicting = 0;
    for (std::size_t w = 0; w < words; ++w) conflicting |= writers[w] | others[w];
    if ((conflicting & ~self) != 0) reject_conflict(wave, is_write, offset);
    Waves* const users = (is_write ? writers_ : readers_).data() + offset / 4;
    for (std::size_t w = 0; w < words; ++w) users[w] |= self;
    if (is_write) std::fill_n(unwritten_.data() + offset / 4, words, 0);
  }

  [[noreturn]] void reject_conflict(int wave, bool is_write, std::size_t offset) const;
  [[noreturn]] static void reject(int wave, bool is_write, std::size_t offset,
                                  std::string_view why);

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Free> memory_;
  // Indexed by word. `unwritten_` has every bit set until some wave writes the word.
  std::vector<Waves> readers_, writers_, unwritten_;
};

}  // namespace sim::amd
