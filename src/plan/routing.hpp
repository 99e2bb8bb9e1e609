// Which sequences are decoded, and how their heads are packed and their keys split. The rules are
// the same for every backend, and depend on a kernel only through its tile sizes and occupancy.
#pragma once

#include <cstdint>

#include "core/split_kv.hpp"

namespace tw {

// Lengths live on the device, so in a mixed batch both launches see every sequence, and each takes
// its own. Prefill goes first: see QueryScheduler::sequence.
struct Routes {
  bool prefill;  // In tiles of one head. This is also the route of every backward pass.
  bool decode;   // Sequences of up to kMaxDecodeQueries, with GQA packing and split-KV.
};

Routes choose_routes(const Problem& problem);

// For a kernel whose tiles have up to `tile_rows` rows, and of which `workers` blocks run at once.
DecodeTiling choose_decode_tiling(const Problem& problem, int tile_rows, int key_tile, int workers);

// The split-KV part of that, for `tiles` tiles of GQA-packed rows. `key_tile` divides 256.
KvSplits choose_splits(const Problem& problem, std::int64_t tiles, int key_tile, int workers);

}  // namespace tw
