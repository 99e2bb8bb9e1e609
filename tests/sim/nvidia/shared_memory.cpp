#include "sim/nvidia/shared_memory.hpp"

#include <sanitizer/asan_interface.h>

#include <cstring>

namespace sim::nvidia {
namespace {

constexpr int kNaNByte = 0xFF;  // In every floating-point type.
constexpr int kGuardBytes = 16 * 1024;
constexpr int kStagger = 16;  // Keeps the warps' records in different sets of the cache.

}  // namespace

struct SharedMemory::Storage {
  alignas(1024) std::byte bytes[kGuardBytes + kSharedCapacity + kGuardBytes];
  std::vector<Write> writes;
  std::vector<Time> reads;
};

SharedMemory::SharedMemory(int slot, int bytes, int warps)
    : size_(bytes), warps_(warps), chunks_(tw::ceil_div(bytes, kChunkBytes) | kStagger) {
  static std::array<Storage, kSms> slots;
  Storage& storage = slots.at(slot);
  storage.writes.assign(chunks_, {});
  storage.reads.assign(static_cast<std::size_t>(warps) * chunks_, 0);
  bytes_ = storage.bytes + kGuardBytes;
  writes_ = storage.writes.data();
  reads_ = storage.reads.data();
  __asan_poison_memory_region(storage.bytes, sizeof storage.bytes);
  __asan_unpoison_memory_region(bytes_, bytes);
  std::memset(bytes_, kNaNByte, bytes);
}

Address SharedMemory::address_of(const void* pointer) const {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(bytes_);
  if (offset > static_cast<std::uintptr_t>(size_)) violate("a pointer is not to shared memory");
  return kBase + static_cast<Address>(offset);
}

void SharedMemory::begin_matrix_read(Address address, Agent warp) {
  matrix_reads_.resize(static_cast<std::size_t>(warps_) * chunks_);
  matrix_reads_[warp * chunks_ + chunk_of(address)] = kInFlight;
  open_matrix_reads_[warp].push_back(chunk_of(address));
}

void SharedMemory::end_matrix_reads(Agent warp, Time now) {
  for (const Address chunk : open_matrix_reads_[warp]) matrix_reads_[warp * chunks_ + chunk] = now;
  open_matrix_reads_[warp].clear();
}

std::byte* SharedMemory::write(Address address, int bytes, Agent warp, const Clock& clock) {
  std::byte* data = at(address, bytes, bytes);
  record_write(address, bytes, {clock.seen[warp], warp, bytes < kChunkBytes}, clock);
  return data;
}

void SharedMemory::begin_write(Address address, int bytes, Agent writer, const Clock& issued) {
  std::byte* data = at(address, bytes, kChunkBytes);
  record_write(address, bytes, {kInFlight, writer}, issued);
  for (int i = 0; i < bytes; i += kChunkBytes) std::memset(data + i, kNaNByte, kChunkBytes);
}

std::byte* SharedMemory::end_write(Address address, int bytes, Time time) {
  for (int i = 0; i < bytes; i += kChunkBytes) writes_[chunk_of(address + i)].time = time;
  return bytes_ + (address - kBase);
}

void SharedMemory::record_write(Address address, int bytes, Write write, const Clock& clock) {
  const Address first = chunk_of(address);
  const Address end = chunk_of(address + bytes - 1) + 1;
  for (Address chunk = first; chunk < end; ++chunk) {
    const Write last = writes_[chunk];
    if (last.time > clock.seen[last.agent] && !(last.partial && write.partial))
      race("writes", kBase + chunk * kChunkBytes, last);
    writes_[chunk] = write;
  }
  const bool checks_matrix_reads = write.agent >= kMaxWarps && !matrix_reads_.empty();
  for (int warp = 0; warp < warps_; ++warp) {
    for (Address chunk = first; chunk < end; ++chunk) {
      if (reads_[warp * chunks_ + chunk] > clock.seen[warp])
        violate("writes shared byte ", chunk * kChunkBytes, " in a race with a read by warp ",
                warp);
      if (checks_matrix_reads && matrix_reads_[warp * chunks_ + chunk] > clock.seen[warp])
        violate("a bulk copy may overtake an ldmatrix of shared byte ", chunk * kChunkBytes,
                " with no proxy fence since warp ", warp, " issued it");
    }
  }
}

void SharedMemory::reject(std::int64_t offset, int bytes, int alignment) const {
  if (offset % alignment != 0) violate("shared byte ", offset, " is not aligned to ", alignment);
  violate("shared bytes ", offset, " to ", offset + bytes - 1, " are outside the block's ", size_);
}

void SharedMemory::race(const char* action, Address address, Write last) {
  const Address byte = address - kBase;
  if (last.agent >= kMaxWarps)
    violate(action, " shared byte ", byte, " in a race with a bulk copy into it");
  violate(action, " shared byte ", byte, " in a race with a ",
          last.time == kInFlight ? "cp.async" : "write", " by warp ", last.agent);
}

void SharedMemory::async_race(Address address, Write last, const Clock& issued) {
  if (last.time > issued.seen[last.agent]) race("an asynchronous operation reads", address, last);
  violate("an asynchronous operation reads shared byte ", address - kBase,
          " with no proxy fence since warp ", last.agent, " wrote it");
}

}  // namespace sim::nvidia
