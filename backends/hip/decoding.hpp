// How a call is decoded (see core/decode.hpp): the forward kernel runs on tiles of folded rows, one
// workgroup for each piece of the keys, and a second kernel gathers the pieces.
#pragma once

#include <cstdint>

#include "core/decode.hpp"
#include "core/kernel_table.hpp"
#include "hip/tiles.hpp"

namespace tw::hip {

struct Decoding {
  int tokens = 0;  // The most that a decoded sequence has; 0 in a launch that does not decode.
  int tiles = 0;   // Of folded rows, for each KV head.
  Pieces pieces;
  Partials<float> partials;

  Decoding() = default;
  Decoding(const Problem& problem, const Kernel& kernel, const Device& device, void* workspace)
      : tokens(smaller(problem.queries, kMostDecodedQueries)),
        tiles(ceil_div(tokens * problem.group_size(), kQueryTile)),
        pieces(problem, all_tiles(problem), kWorkgroupsPerUnit * device.processors,
               kernel.key_tile),
        partials(problem, tokens, pieces, workspace) {}

  [[nodiscard]] std::int64_t workgroups(const Problem& problem) const {
    return all_tiles(problem) * pieces.most();
  }

 private:
  static constexpr int kWorkgroupsPerUnit = 2;

  [[nodiscard]] std::int64_t all_tiles(const Problem& problem) const {
    return std::int64_t{problem.batch} * problem.kv_heads * tiles;
  }
};

void load_gather();
void launch_gather(const Problem& problem, const Decoding& decoding, const Launch& launch);

}  // namespace tw::hip
