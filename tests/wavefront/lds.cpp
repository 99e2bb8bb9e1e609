#include "wavefront/lds.hpp"

#include <bit>
#include <cstring>

#include "core/error.hpp"
#include "wavefront/chip.hpp"

namespace wavefront {

void* Lds::storage(std::size_t bytes, std::size_t alignment) {
  if (!memory_) {
    memory_.reset(std::aligned_alloc(alignment, bytes));
    std::memset(memory_.get(), 0xFF, bytes);
    readers_.resize(bytes / 4);
    writers_.resize(bytes / 4);
    unwritten_.resize(bytes / 4, ~Waves{0});
  }
  return memory_.get();
}

void Lds::pass_barrier() {
  std::ranges::fill(readers_, 0);
  std::ranges::fill(writers_, 0);
}

// Names the fault of the first word that has one.
void Lds::reject_rivals(int wave, bool is_write, std::size_t offset) const {
  for (std::size_t w = offset / 4;; ++w) {
    if (const Waves rivals = (writers_[w] | (is_write ? readers_[w] : 0)) & ~(1U << wave))
      reject(wave, is_write, offset, tw::text(" in a race with wave ", std::countr_zero(rivals)));
    if (!is_write && unwritten_[w] != 0)
      reject(wave, is_write, offset, " before any wave has written it");
  }
}

void Lds::reject(int wave, bool is_write, std::size_t offset, std::string_view why) {
  throw Violation(
      tw::text("wave ", wave, is_write ? " writes" : " reads", " LDS byte ", offset, why));
}

}  // namespace wavefront
