// Instructions in which the lanes of a warp trade registers.

#include <cstring>

#include "sim/nvidia/machine.hpp"

namespace sim::nvidia {
namespace {

void check_mask(unsigned mask) {
  if (mask != kAllLanes) violate("the model takes only the mask of a whole warp");
}

// An all-gather of one word from each lane.
const std::array<std::uint64_t, kLanes>& all_gather(const char* instruction, std::uint64_t word) {
  Exchange& exchange = this_warp().exchange;
  exchange.words_in[position.lane] = word;
  if (converge(instruction)) exchange.words_out = exchange.words_in;
  return exchange.words_out;
}

}  // namespace

void sync_warp(unsigned mask) {
  check_mask(mask);
  converge("__syncwarp");
}

bool elect() { return converge("elect.sync"); }

std::uint64_t shuffle(unsigned mask, std::uint64_t value, unsigned source_lane) {
  check_mask(mask);
  const std::uint32_t live = this_warp().live;
  const std::uint64_t word = all_gather("shfl.sync", value)[source_lane];
  return (live >> source_lane & 1) != 0 ? word : ~std::uint64_t{0};
}

unsigned ballot(unsigned mask, bool flag) {
  check_mask(mask);
  Warp& warp = this_warp();
  Exchange& exchange = warp.exchange;
  exchange.words_in[position.lane] = flag ? 1 : 0;
  if (converge("vote.sync")) {
    std::uint64_t votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= (exchange.words_in[lane] & 1) << lane;
    exchange.words_out[0] = votes & warp.live;
  }
  return static_cast<unsigned>(exchange.words_out[0]);
}

void load_matrices(std::uint32_t (&pairs)[4], Address row, bool transposed) {
  Warp& warp = this_warp();
  Exchange& exchange = warp.exchange;
  const int lane = position.lane;
  exchange.words_in[lane] = row;
  if (converge_all("ldmatrix", transposed ? 1 : 0)) {
    BankUse banks;
    for (int l = 0; l < kLanes; ++l) {
      const auto address = static_cast<Address>(exchange.words_in[l]);
      banks.add(l, address, kChunkBytes);
      std::memcpy(exchange.matrices_out.row(l),
                  warp.block.shared.read(address, kChunkBytes, warp.index, warp.clock),
                  kChunkBytes);
      if (!warp.block.mbarriers.empty()) warp.block.shared.begin_matrix_read(address, warp.index);
    }
  }
  for (int m = 0; m < 4; ++m) {
    const Matrices& matrices = exchange.matrices_out;
    pairs[m] = transposed ? matrices.transposed_pair(m, lane) : matrices.pairs[m][lane];
  }
}

void store_matrices(const std::uint32_t (&pairs)[4], Address row) {
  Warp& warp = this_warp();
  Exchange& exchange = warp.exchange;
  const int lane = position.lane;
  exchange.words_in[lane] = row;
  for (int m = 0; m < 4; ++m) exchange.matrices_in.pairs[m][lane] = pairs[m];
  if (!converge_all("stmatrix")) return;
  warp.block.shared.end_matrix_reads(warp.index, warp.now());
  BankUse banks;
  for (int l = 0; l < kLanes; ++l) {
    const auto address = static_cast<Address>(exchange.words_in[l]);
    banks.add(l, address, kChunkBytes);
    std::memcpy(warp.block.shared.write(address, kChunkBytes, warp.index, warp.clock),
                exchange.matrices_in.row(l), kChunkBytes);
  }
}

void set_registers(int count) {
  if (count < 24 || count > 256 || count % 8 != 0) violate("setmaxnreg is given ", count);
  if (converge_all("setmaxnreg", count)) this_warp().registers = count;
}

}  // namespace sim::nvidia
