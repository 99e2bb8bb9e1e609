#include "wavefront/lds.hpp"

#include <bit>
#include <cstring>
#include <span>

#include "core/error.hpp"
#include "wavefront/chip.hpp"

namespace wavefront {

void* Lds::storage(std::size_t bytes, std::size_t alignment) {
  if (!memory_) {
    memory_.reset(std::aligned_alloc(alignment, bytes));
    std::memset(memory_.get(), 0xFF, bytes);
    words_.resize(bytes / 4);
  }
  return memory_.get();
}

int Lds::touch(int wave, const void* address, int bytes, bool is_write) {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(memory_.get());
  const auto violation = [&](const auto&... why) {
    return Violation(
        tw::text("wave ", wave, is_write ? " writes" : " reads", " LDS byte ", offset, why...));
  };
  if (offset / 4 + bytes / 4 > words_.size()) throw violation(", which is out of bounds");
  if ((offset & (bytes - 1)) != 0) throw violation(", which is misaligned");

  const std::uint32_t self = 1U << wave;
  for (History& word : std::span(words_).subspan(offset / 4, bytes / 4)) {
    if (const std::uint32_t rivals = (word.writers | (is_write ? word.readers : 0)) & ~self) {
      throw violation(" in a race with wave ", std::countr_zero(rivals));
    }
    if (!is_write && !word.initialised) throw violation(" before any wave has written it");
    (is_write ? word.writers : word.readers) |= self;
    word.initialised = true;
  }
  return static_cast<int>(offset);
}

void Lds::pass_barrier() {
  for (History& word : words_) word.readers = word.writers = 0;
}

}  // namespace wavefront
