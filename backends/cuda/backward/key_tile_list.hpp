// The jobs of an uneven batch, for a main kernel with kListsKeyTiles. The preprocess lists the key
// tiles, longest first, and leaves out those that are all padding. The main kernel then writes the
// padding's zeros on the side, and the preprocess and the postprocess skip those rows.
#pragma once

#include <cstddef>

#include "core/scheduler.hpp"
#include "cuda/key_mask/kept_keys.hpp"
#include "cuda/tile/shared_tile.hpp"
#include "plan/kernel.hpp"

namespace tw::cuda {

// How many of a sequence's tiles come before its padding.
struct LiveTiles {
  int of_queries;
  int of_keys;
};

class KeyTileList {
 public:
  KeyTileList(const Problem& problem, const Launch& launch, std::byte* memory, std::size_t offset)
      : key_tile_(launch.kernel->key_tile) {
    // Sequences that share a bias should run together, and d_bias needs every tile.
    if (!launch.kernel->has(kListsKeyTiles) || problem.bias) return;
    const std::int64_t tiles = KeyScheduler<unsigned>::count(problem, key_tile_);
    if (tiles * launch.query_splits.count() <= launch.workers) return;
    const bool has_padding = may_have_padding(problem, *launch.kernel);
    if (!has_padding && problem.may_be_even()) return;
    capacity_ = static_cast<int>(tiles / problem.kv_heads);
    padded_sequences_ = has_padding ? problem.batch : 0;
    if (memory != nullptr) runs_ = reinterpret_cast<SequenceRun*>(memory + offset);
  }

  // A multiple of 16.
  [[nodiscard]] std::size_t bytes() const {
    return sizeof(SequenceRun) * capacity_ + sizeof(LiveTiles[2]) * ceil_div(padded_sequences_, 2);
  }

  // See tile/longest_first.cuh. With a capacity of 0, the order is the KeyScheduler's own.
  [[nodiscard]] TW_INLINE int capacity() const { return capacity_; }
  [[nodiscard]] TW_INLINE SequenceRun* runs() const { return runs_; }
  [[nodiscard]] TW_INLINE int key_tile() const { return key_tile_; }

  [[nodiscard]] TW_INLINE bool omits_padding() const { return padded_sequences_ != 0; }
  // The table of LiveTiles exists only if omits_padding().
  [[nodiscard]] TW_INLINE LiveTiles& live_tiles(int batch) const {
    return reinterpret_cast<LiveTiles*>(runs_ + capacity_)[batch];
  }

 private:
  static bool may_have_padding(const Problem& problem, const Kernel& kernel) {
    const bool has_ends =
        problem.q_lengths || problem.kv_lengths || KeptKeysTable::is_needed(problem);
    // An UnevenDeal counts the strips in an int, and zero_rows needs tensors of over 64 rows.
    const double rows = larger(problem.queries, problem.keys);
    const double strips = 2 * rows * problem.batch * problem.heads / kStripRows;
    return has_ends && !problem.is_packed() && strips <= kMaxLength &&
           problem.keys > kernel.key_tile && problem.queries > kernel.query_tile;
  }

  SequenceRun* runs_ = nullptr;
  int capacity_ = 0;
  int padded_sequences_ = 0;
  int key_tile_;
};

}  // namespace tw::cuda
