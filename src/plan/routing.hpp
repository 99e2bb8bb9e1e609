// Which sequences are decoded, and how their heads are packed and their keys split. The rules are
// the same for every backend, and depend on a kernel only through its tile sizes and occupancy.
#pragma once

#include <cstdint>

#include "core/split_kv.hpp"
#include "plan/device.hpp"
#include "plan/kernel.hpp"

namespace tw {

// Lengths live on the device, so in a mixed batch both launches see every sequence, and each takes
// its own. Prefill goes first: see QueryScheduler::sequence.
struct Routes {
  bool prefill;  // In tiles of one head. This is also the route of every backward pass.
  // Sequences of up to this many queries are decoded, with GQA packing and split-KV. 0 for none.
  int decoded_queries = 0;

  [[nodiscard]] bool decodes() const { return decoded_queries != 0; }
};

Routes choose_routes(const Problem& problem, const Device& device);

// Whether a kServing kernel could take the problem at all, and whether it should be weighed against
// those routes.
bool can_serve(const Problem& problem);
bool may_serve(const Problem& problem);

// Whether either route could take the whole batch, and so should be weighed against that kernel.
bool may_prefill_all(const Problem& problem);
bool may_decode_all(const Problem& problem, int tile_rows);

// The most KV splits that kPrefill, kDecode or kServing gives a sequence.
int most_splits(const Problem& problem, Features route);

// The most keys that a sequence's queries can see, by its capacity and the window.
int most_visible_keys(const Problem& problem);

// The keys that the longest sequence probably has. In a packed batch the only bound that the host
// can trust is the whole tensor, so this assumes that keys are spread as queries are.
int likely_keys(const Problem& problem);

// A serving batch has more keys than queries, since it reads a cache.
bool reads_cache(const Problem& problem);

// For `tokens` queries of each sequence, and a kernel whose tiles have up to `tile_rows` rows, of
// which `workers` blocks run at once.
DecodeTiling choose_decode_tiling(const Problem& problem, int tokens, int tile_rows, int key_tile,
                                  int workers);

// The split-KV part of that, for `tiles` tiles of GQA-packed rows. `key_tile` divides 256.
KvSplits choose_splits(const Problem& problem, int tokens, std::int64_t tiles, int key_tile,
                       int workers);

}  // namespace tw
