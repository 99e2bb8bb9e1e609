// Asynchronous copies that have been issued. Each takes effect as late as it may.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "warp/shared_memory.hpp"
#include "warp/tensor_map.hpp"

namespace warp {

// cp.async. It lands when its thread waits for it.
struct ChunkCopy {
  Address destination;
  int group;
  std::array<std::byte, kChunkBytes> data;
};

// A box of a tensor, or else a plain run of bytes, and its place in shared memory.
struct Transfer {
  Address shared;
  int bytes;
  std::byte* global = nullptr;
  std::optional<TensorMap> map;
  Corner corner{};
};

// It lands when no warp of its block can run, and one waits for its barrier.
struct BulkLoad {
  Transfer transfer;
  Address barrier;
};

// It reads shared memory when its thread waits for that. It reaches global memory when its thread
// waits for that too, or else when the grid ends.
struct BulkStore {
  Transfer transfer;
  bool adds;
  int group;
  Clock issued;
  std::vector<std::byte> data;  // Empty until it has been read.
};

struct Block;

// False if there is none to land.
bool land_one_load(Block& block);

// In a random order.
void complete(std::vector<BulkStore>& stores);

}  // namespace warp
