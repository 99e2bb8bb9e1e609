// Asynchronous copies that have been issued. Each takes effect as late as it may.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "sim/nvidia/shared_memory.hpp"
#include "sim/nvidia/tensor_map.hpp"

namespace sim::nvidia {

// cp.async. It lands when its thread waits for it.
struct ChunkCopy {
  Address destination;
  int group;
  std::array<std::byte, kChunkBytes> data;
};

// The cp.async copies of a thread that has left it to them to arrive at an mbarrier. Like a
// BulkLoad, they land only when no warp of the block can run.
struct ArrivingCopies {
  Address barrier;
  Agent warp;
  Clock issued;
  std::vector<ChunkCopy> copies;
};

// A box of a tensor, or else a plain run of bytes, and its place in shared memory.
struct Transfer {
  Address shared;
  int bytes;
  std::byte* global = nullptr;
  std::optional<TensorMap> map;
  BoxCoord coord{};
};

// A TMA or bulk load. It completes only when no warp of its block can run.
struct BulkLoad {
  Transfer transfer;
  Address barrier;
};

// A TMA or bulk store. It reads shared memory at its thread's wait_group.read, and writes global
// memory at its thread's full wait_group, or else when the grid ends.
struct BulkStore {
  Transfer transfer;
  bool adds;
  int group;
  Clock issued;
  std::vector<std::byte> data;  // Empty until it has been read.
};

struct Block;

// Completes one bulk load, preferring one that a warp waits for, or else the ArrivingCopies of one
// mbarrier. False if none is in flight.
bool land_one_load(Block& block);

// Writes these stores to global memory, in a random order.
void complete(std::vector<BulkStore>& stores);

}  // namespace sim::nvidia
