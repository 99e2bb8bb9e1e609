#include "sim/amd/lds.hpp"

#include <bit>
#include <cstring>

#include "plan/error.hpp"
#include "sim/amd/chip.hpp"

namespace sim::amd {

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

// Reports the race or the uninitialised read at the first word that has either.
void Lds::reject_conflict(int wave, bool is_write, std::size_t offset) const {
  for (std::size_t w = offset / 4;; ++w) {
    if (const Waves others = (writers_[w] | (is_write ? readers_[w] : 0)) & ~(1U << wave))
      reject(wave, is_write, offset, tw::text(" in a race with wave ", std::countr_zero(others)));
    if (!is_write && unwritten_[w] != 0)
      reject(wave, is_write, offset, " before any wave has written it");
  }
}

void Lds::reject(int wave, bool is_write, std::size_t offset, std::string_view why) {
  throw Violation(
      tw::text("wave ", wave, is_write ? " writes" : " reads", " LDS byte ", offset, why));
}

}  // namespace sim::amd
