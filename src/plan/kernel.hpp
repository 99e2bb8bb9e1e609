// What a kernel declares about itself. The planner knows nothing else of it, so adding a kernel
// means adding an entry to a backend's table.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "core/modifiers.hpp"
#include "plan/launch.hpp"

namespace tw {

// A set of the bits below. A kernel is a candidate for a problem if it has every feature that the
// problem needs.
using Features = unsigned;

// A problem needs one of these two.
inline constexpr Features kSameTypeCache = 1 << 0;  // k and v have q's type.
inline constexpr Features kFp8Cache = 1 << 1;       // k and v are e4m3 under a 16-bit q.

inline constexpr Features kPagedCache = 1 << 2;

// Each of its routes needs one of these three: see plan/routing.hpp.
inline constexpr Features kPrefill = 1 << 3;  // Any number of queries, in tiles of one head.
inline constexpr Features kDecode = 1 << 4;   // Few queries, with GQA packing and split-KV.
// Any number of queries, with GQA packing, and with KV splits that it chooses on the device.
inline constexpr Features kServing = 1 << 5;

// No problem needs these, but the planner makes use of them.
inline constexpr Features kSplitQ = 1 << 6;    // See core/split_q.hpp.
inline constexpr Features kKeyMasks = 1 << 7;  // A key mask is no score modifier to it.

// A problem with a block mask needs the first. A kernel with the second takes no other problem.
inline constexpr Features kBlockMasks = 1 << 8;
inline constexpr Features kOnlyBlockMasks = 1 << 9;

inline constexpr Features kTopK = 1 << 10;        // See core/top_k.hpp.
inline constexpr Features kOnlyLatent = 1 << 11;  // It reads the values from its tile of keys.
// Its block has all the keys of a sequence, and is the whole backward pass: see fits_one_key_tile.
inline constexpr Features kOnlyOneKeyTile = 1 << 12;
// It starts soon, and has small blocks that share an SM. Its forward pass is GQA-packed in strips
// of 16 tokens. Its backward pass is one grid of key tiles and query tiles: see fits_one_launch.
inline constexpr Features kLight = 1 << 13;
// In the backward pass it takes an uneven batch longest first, and tiles of padding are not jobs.
inline constexpr Features kListsKeyTiles = 1 << 14;

// In microseconds on an H200, with the kernel's code evicted from L2, as it is between the layers
// of a model. They are fitted to the serving and training sweeps: see docs/performance.md.
struct Overheads {
  float call = 10;      // From launch to result, with no keys.
  float tile = 1.3F;    // Starting and finishing one whole query tile.
  float splitting = 0;  // Writing and combining the partial results of splits.
  float dq_tile = 0;    // Where dQ has a kernel of its own: `tile`, for that kernel.
  float dq_sum = 0;     // Where several key tiles add to dQ: the launch that converts their sum.
  float step = 0;       // With kLight: one turn of the main loop, in a block that is alone.
};

inline constexpr double kRatedSms = 132;  // Kernel::teraflops are of so many.

struct Kernel {
  const char* name;
  Pass pass = Pass::kForward;
  DType type;  // Of q.
  Features features;
  ModifierSet modifiers;
  int head_size;  // The largest that it takes.
  int value_size;

  int query_tile;
  int key_tile;  // With kDecode, a power of two up to 256.
  int shared_bytes = 0;
  int blocks_per_sm = 1;
  int teraflops = 1;      // Its rate on long, whole tiles, on an H100.
  int page_multiple = 1;  // It reaches that rate only over pages of a multiple of this many keys.
  int least_rows = 0;     // If not 0, it skips the empty part of a query tile, in steps of this.
  // If not 0, it moves causal tiles up in steps of so many rows, to make the ragged one the first.
  int shift_rows = 0;
  Overheads overheads{};
  int most_sequences = kMaxLength;

  bool persistent = false;           // Its grid is one wave, whose blocks loop over the tiles.
  bool clears_unowned_rows = false;  // It also writes the rows of core/tasks/unowned.hpp.

  std::span<const Stage* const> stages;
  // What its stages need, apart from a SplitKvWorkspace. Null for nothing.
  std::size_t (*workspace_bytes)(const Problem& problem, const Launch& launch) = nullptr;

  [[nodiscard]] constexpr bool has(Features wanted) const { return (features & wanted) == wanted; }
};

// For Kernel::stages, in the order in which they run.
template <const Stage&... kStages>
inline constexpr std::array<const Stage*, sizeof...(kStages)> kStagesOf{&kStages...};

using KernelTable = std::span<const Kernel* const>;

}  // namespace tw
