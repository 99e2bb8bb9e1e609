// A block's shared memory, and who last wrote and read each 16 bytes of it.
//
// Accesses through plain C++ references leave no record. ASan checks their bounds; and they meet
// NaN wherever nothing has been written yet, or a copy is still on its way.
#pragma once

#include <cstddef>
#include <vector>

#include "sim/nvidia/clock.hpp"
#include "sim/nvidia/instructions.hpp"

namespace sim::nvidia {

inline constexpr int kChunkBytes = 16;

// Where TMA and wgmma keep the chunk at this address, in a layout with rows of `width` bytes.
constexpr Address swizzled(Address address, unsigned width) {
  return address ^ (address >> 3 & (width - kChunkBytes));
}

class SharedMemory {
 public:
  static constexpr Address kBase = 1024;  // As on a card, which reserves what lies below.

  SharedMemory(int slot, int bytes, int warps);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Address address_of(const void* pointer) const;

  [[nodiscard]] std::byte* at(Address address, int bytes, int alignment) const {
    const std::int64_t offset = std::int64_t{address} - kBase;
    if (offset < 0 || offset + bytes > size_ || offset % alignment != 0)
      reject(offset, bytes, alignment);
    return bytes_ + offset;
  }

  // Each of these checks an access for races, records it, and gives the bytes.

  const std::byte* read(Address address, int bytes, Agent warp, const Clock& clock) {
    const std::byte* data = at(address, bytes, bytes);
    const Write last = writes_[chunk_of(address)];
    if (last.time > clock.seen[last.agent]) race("reads", address, last);
    reads_[warp * chunks_ + chunk_of(address)] = clock.seen[warp];
    return data;
  }

  // A read by TMA or wgmma, which may have read the chunk at any time from `issued` to `now`.
  const std::byte* read_async(Address address, Agent warp, const Clock& issued, Time now) {
    const std::byte* data = at(address, kChunkBytes, kChunkBytes);
    const Write last = writes_[chunk_of(address)];
    if (last.time > (last.agent < kMaxWarps ? issued.fenced[last.agent] : issued.seen[last.agent]))
      async_race(address, last, issued);
    reads_[warp * chunks_ + chunk_of(address)] = now;
    return data;
  }

  // An mbarrier arrival does not wait for an earlier ldmatrix, and a bulk copy is not ordered after
  // one. So for bulk copies its read lasts until the warp fences or uses the registers.
  void begin_matrix_read(Address address, Agent warp);
  void end_matrix_reads(Agent warp, Time now);

  std::byte* write(Address address, int bytes, Agent warp, const Clock& clock);

  // The two ends of an asynchronous write. In between, the bytes are NaN, and any access races.
  void begin_write(Address address, int bytes, Agent writer, const Clock& issued);
  std::byte* end_write(Address address, int bytes, Time time);

 private:
  struct Storage;
  struct Write {
    Time time = 0;
    Agent agent = 0;
    bool partial = false;  // Other warps may be writing the rest of the chunk.
  };

  static constexpr Time kInFlight = ~Time{0};

  static Address chunk_of(Address address) { return (address - kBase) / kChunkBytes; }

  void record_write(Address address, int bytes, Write write, const Clock& clock);

  [[noreturn]] void reject(std::int64_t offset, int bytes, int alignment) const;
  [[noreturn]] static void race(const char* action, Address address, Write last);
  [[noreturn]] static void async_race(Address address, Write last, const Clock& issued);

  std::byte* bytes_;
  int size_;
  int warps_;
  int chunks_;
  Write* writes_;
  Time* reads_;                     // By warp, then by chunk.
  std::vector<Time> matrix_reads_;  // Likewise, or empty if there has been none.
  std::array<std::vector<Address>, kMaxWarps> open_matrix_reads_;
};

}  // namespace sim::nvidia
