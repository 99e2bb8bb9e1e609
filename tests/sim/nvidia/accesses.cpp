// One lane's accesses to memory.

#include <cstring>

#include "sim/nvidia/machine.hpp"

namespace sim::nvidia {

void* shared_memory(std::size_t bytes) {
  return this_block().shared.at(SharedMemory::kBase, static_cast<int>(bytes), 1);
}

Address shared_address(const void* pointer) { return this_block().shared.address_of(pointer); }

void load_shared(void* value, Address source, int bytes) {
  Warp& warp = this_warp();
  std::memcpy(value, warp.block.shared.read(source, bytes, warp.index, warp.clock), bytes);
  warp.accesses.add(__builtin_return_address(0), position.lane, source, bytes);
}

void store_shared(Address destination, const void* value, int bytes) {
  Warp& warp = this_warp();
  std::memcpy(warp.block.shared.write(destination, bytes, warp.index, warp.clock), value, bytes);
  warp.accesses.add(__builtin_return_address(0), position.lane, destination, bytes);
}

void check_alignment(const void* global, int bytes) {
  if (reinterpret_cast<std::uintptr_t>(global) % bytes != 0)
    violate("a global address is not aligned to ", bytes);
}

void fence_async_proxy() {
  if (planted == Fault::kFence) return;
  Warp& warp = this_warp();
  warp.block.shared.end_matrix_reads(warp.index, warp.now());
  std::copy_n(warp.clock.seen.begin(), kMaxWarps, warp.clock.fenced.begin());
  warp.tick();
}

}  // namespace sim::nvidia
