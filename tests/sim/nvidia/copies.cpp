#include "sim/nvidia/copies.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "sim/nvidia/machine.hpp"

namespace sim::nvidia {
namespace {

Transfer box_transfer(Address shared, const CUtensorMap& opaque, BoxCoord coord) {
  const TensorMap map = TensorMap::of(opaque);
  const int bytes = map.rows() * map.row_bytes();
  static_cast<void>(this_block().shared.at(shared, bytes, 128));
  if (coord.at[0] * map.stride_bytes[0] % kChunkBytes != 0)
    violate("a box starts at column ", coord.at[0], ", which is not on a 16-byte boundary");
  return {.shared = shared, .bytes = bytes, .map = map, .coord = coord};
}

Transfer plain_transfer(Address shared, const void* global, int bytes) {
  if (bytes <= 0 || bytes % kChunkBytes != 0) violate("a bulk copy of ", bytes, " bytes");
  static_cast<void>(this_block().shared.at(shared, bytes, kChunkBytes));
  check_alignment(global, kChunkBytes);
  return {shared, bytes, static_cast<std::byte*>(const_cast<void*>(global))};
}

// The swizzled address of the 16-byte chunk at this offset in the transfer.
Address chunk_address(const Transfer& transfer, int offset) {
  return swizzled(transfer.shared + offset,
                  transfer.map ? transfer.map->swizzle_bytes : kChunkBytes);
}

// Calls visit(global, offset in the transfer, bytes) for all that lies inside the tensor.
template <class Visit>
void for_each_run(const Transfer& transfer, Visit visit) {
  if (!transfer.map) return visit(transfer.global, 0, transfer.bytes);
  for (int row = 0; row < transfer.map->rows(); ++row) {
    const TensorMap::Run run = transfer.map->run(transfer.coord, row);
    if (run.bytes > 0)
      visit(run.global, row * transfer.map->row_bytes() + run.skipped_bytes, run.bytes);
  }
}

void start_load(const Transfer& transfer, Address barrier) {
  Block& block = this_block();
  block.shared.begin_write(transfer.shared, transfer.bytes, mbarrier_at(block, barrier).agent,
                           this_warp().clock);
  block.loads.push_back({transfer, barrier});
}

void land(Block& block, const BulkLoad& load) {
  const Transfer& transfer = load.transfer;
  static std::vector<std::byte> data;
  data.assign(transfer.bytes, {});
  for_each_run(transfer, [&](const std::byte* global, int offset, int bytes) {
    std::memcpy(&data[offset], global, bytes);
  });
  const Time time = mbarrier_at(block, load.barrier).land(transfer.bytes);
  for (int offset = 0; offset < transfer.bytes; offset += kChunkBytes) {
    std::memcpy(block.shared.end_write(chunk_address(transfer, offset), kChunkBytes, time),
                &data[offset], kChunkBytes);
  }
}

bool land_arriving_copies(Block& block) {
  if (block.arriving.empty()) return false;
  const Address barrier = block.arriving[random_below(block.arriving.size())].barrier;
  std::erase_if(block.arriving, [&](const ArrivingCopies& thread) {
    if (thread.barrier != barrier) return false;
    for (const ChunkCopy& copy : thread.copies) {
      std::memcpy(
          block.shared.end_write(copy.destination, kChunkBytes, thread.issued.seen[thread.warp]),
          copy.data.data(), kChunkBytes);
    }
    mbarrier_at(block, barrier).arrive(thread.issued, 0);
    return true;
  });
  return true;
}

bool is_awaited(Block& block, const BulkLoad& load) {
  const unsigned* phase = &mbarrier_at(block, load.barrier).phase;
  return std::ranges::any_of(block.warps, [&](const Warp& warp) {
    return warp.blocked != 0 && warp.lanes[std::countr_zero(warp.blocked)].wait.word == phase;
  });
}

void start_store(const Transfer& transfer, bool adds) {
  Lane& lane = this_lane();
  lane.stores.push_back({transfer, adds, lane.store_groups, this_warp().clock});
  this_warp().tick();
}

void read_source(BulkStore& store) {
  Warp& warp = this_warp();
  store.data.resize(store.transfer.bytes);
  for (int offset = 0; offset < store.transfer.bytes; offset += kChunkBytes) {
    std::memcpy(&store.data[offset],
                warp.block.shared.read_async(chunk_address(store.transfer, offset), warp.index,
                                             store.issued, warp.now()),
                kChunkBytes);
  }
}

void write_destination(BulkStore& store) {
  for_each_run(store.transfer, [&](std::byte* global, int offset, int bytes) {
    if (store.adds) {
      std::vector<float> sums(bytes / sizeof(float));
      std::memcpy(sums.data(), global, bytes);  // Through memcpy, whose bounds ASan checks.
      auto* terms = reinterpret_cast<float*>(&store.data[offset]);
      for (const float sum : sums) *terms++ += sum;
    }
    std::memcpy(global, &store.data[offset], bytes);
  });
}

}  // namespace

// ---- cp.async ----

void copy_async(Address destination, const void* chunk) {
  Warp& warp = this_warp();
  Lane& lane = this_lane();
  warp.block.shared.begin_write(destination, kChunkBytes, warp.index, warp.clock);
  warp.accesses.add(__builtin_return_address(0), position.lane, destination, kChunkBytes);
  lane.copies.reserve(32);
  ChunkCopy& copy = lane.copies.emplace_back(ChunkCopy{destination, lane.copy_groups});
  std::memcpy(copy.data.data(), chunk, kChunkBytes);
}

void commit_copies() { ++this_lane().copy_groups; }

void wait_for_copies(int still_in_flight) {
  Warp& warp = this_warp();
  Lane& lane = this_lane();
  if (planted == Fault::kWait) ++still_in_flight;
  std::erase_if(lane.copies, [&](const ChunkCopy& copy) {
    if (copy.group >= lane.copy_groups - still_in_flight) return false;
    std::memcpy(warp.block.shared.end_write(copy.destination, kChunkBytes, warp.now()),
                copy.data.data(), kChunkBytes);
    return true;
  });
}

void arrive_after_copies(Address barrier) {
  Warp& warp = this_warp();
  warp.block.arriving.push_back(
      {barrier, warp.index, warp.clock, std::exchange(this_lane().copies, {})});
  warp.tick();
}

// ---- Bulk loads ----

void tma_load(Address destination, const CUtensorMap& map, BoxCoord coord, Address barrier) {
  start_load(box_transfer(destination, map, coord), barrier);
}

void bulk_load(Address destination, const void* source, int bytes, Address barrier) {
  start_load(plain_transfer(destination, source, bytes), barrier);
}

bool land_one_load(Block& block) {
  std::vector<BulkLoad>& loads = block.loads;
  if (loads.empty()) return land_arriving_copies(block);
  std::size_t pick = random_below(loads.size());
  for (std::size_t tries = 1; tries < loads.size() && !is_awaited(block, loads[pick]); ++tries)
    pick = (pick + 1) % loads.size();
  land(block, loads[pick]);
  loads[pick] = loads.back();
  loads.pop_back();
  return true;
}

// ---- Bulk stores ----

void tma_store(const CUtensorMap& map, BoxCoord coord, Address source) {
  if (std::ranges::min(coord.at) < 0) violate("a box is stored at a negative coordinate");
  start_store(box_transfer(source, map, coord), false);
}

void bulk_store(void* destination, Address source, int bytes, bool adds) {
  start_store(plain_transfer(source, destination, bytes), adds);
}

void commit_stores() { ++this_lane().store_groups; }

void wait_for_stores(int still_in_flight, bool only_reads) {
  Lane& lane = this_lane();
  const auto end = std::ranges::find_if(lane.stores, [&](const BulkStore& store) {
    return store.group >= lane.store_groups - still_in_flight;
  });
  for (auto store = lane.stores.begin(); store != end; ++store) {
    if (store->data.empty()) read_source(*store);
  }
  if (only_reads) return;
  std::vector<BulkStore> due(std::move_iterator(lane.stores.begin()), std::move_iterator(end));
  lane.stores.erase(lane.stores.begin(), end);
  complete(due);
}

void complete(std::vector<BulkStore>& stores) {
  for (; !stores.empty(); stores.pop_back()) {
    std::swap(stores[random_below(stores.size())], stores.back());
    write_destination(stores.back());
  }
}

}  // namespace sim::nvidia
