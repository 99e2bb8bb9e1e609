// The workspace through which the kernels of a backward pass talk (see stages.hpp): the fp32
// accumulator of dQ, each row's RowTerms, the partial sums of split-Q, the list of key tiles,
// and the semaphores and counters.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/backward.hpp"
#include "core/tiling.hpp"
#include "cuda/backward/bias_tiling.hpp"
#include "cuda/backward/key_tile_list.hpp"
#include "cuda/key_mask/kept_keys.hpp"
#include "cuda/tile/shared_tile.hpp"
#include "plan/kernel.hpp"

namespace tw::cuda {

// The RowTerms of one query tile. They take 16 bytes a row, of which half are for dropout.
struct TermsAt {
  float* shifts;
  float* deltas;
  std::uint64_t* dropout_states;

  TW_INLINE static TermsAt of(float* tile, int rows) {
    return {tile, tile + rows, reinterpret_cast<std::uint64_t*>(tile + 2 * rows)};
  }
  [[nodiscard]] TW_INLINE TermsAt from(int row) const {
    return {shifts + row, deltas + row, dropout_states + row};
  }
  TW_INLINE void store(const RowTerms<float>& terms, bool drops) const {
    *shifts = terms.shift;
    *deltas = terms.delta;
    if (drops) *dropout_states = terms.dropout_state;
  }
};

// The RowTerms of a fragment's rows, as differentiate_scores wants them.
template <class Fragment>
struct TermsOf {
  TermsAt first;

  [[nodiscard]] TW_INLINE float shift(int r) const { return first.shifts[Fragment::row_offset(r)]; }
  [[nodiscard]] TW_INLINE float delta(int r) const { return first.deltas[Fragment::row_offset(r)]; }
  [[nodiscard]] TW_INLINE std::uint64_t dropout_state(int r) const {
    return first.dropout_states[Fragment::row_offset(r)];
  }
};

// The same in registers, for a fragment that has few rows.
template <class Fragment>
struct HeldTerms {
  PerRow<Fragment> shifts;
  PerRow<Fragment> deltas;
  PerRow<Fragment, std::uint64_t> states;

  TW_INLINE void read(int r, TermsAt stored, bool drops) {
    shifts[r] = *stored.shifts;
    deltas[r] = *stored.deltas;
    if (drops) states[r] = *stored.dropout_states;
  }

  [[nodiscard]] TW_INLINE float shift(int r) const { return shifts[r]; }
  [[nodiscard]] TW_INLINE float delta(int r) const { return deltas[r]; }
  [[nodiscard]] TW_INLINE std::uint64_t dropout_state(int r) const { return states[r]; }
};

template <int kRows, bool kMayDrop>
struct alignas(16) TermTile {
  static constexpr int kBytes = kRows * (kMayDrop ? 16 : 8);

  float words[kBytes / 4];

  [[nodiscard]] TW_INLINE TermsAt from(int row) { return TermsAt::of(words, kRows).from(row); }
};

// How the key tiles' contributions to dQ are summed. The accumulator stays in MMA fragment order,
// so that the main kernel needs no transpose: a strip of 16 rows is a series of 16 x 8 fragments,
// in which each lane has four floats.
enum class DqReduction : std::uint8_t {
  // By atomics. A lane's four floats are 32 apart, so that a warp's addition covers one cache line.
  // The accumulator starts as zeros.
  kAtomic,
  // By TMA's bulk reduction, with a lane's four floats together. The first contribution to a tile
  // is a store that raises its semaphore, so a semaphore of 0 stands for a tile of zeros. A
  // sequence whose keys fit one tile has nothing to sum, and the main kernel writes its dQ itself.
  kBulk,
  // There is no sum, since dQ has a kernel of its own, or a block has all of its keys.
  kNone,
};
inline constexpr int kFragmentFloats = 128;

class Workspace {
 public:
  Workspace(const Problem& problem, const Launch& launch, DqReduction reduction, void* memory)
      : tiles_(problem, launch.kernel->query_tile),
        strips_(problem, kStripRows),
        strip_floats_(kStripRows * launch.kernel->head_size),
        tiling_(Tiling::of_queries(problem, launch.kernel->query_tile)),
        memory_(static_cast<std::byte*>(memory)),
        kept_keys_(problem, memory),
        key_tiles_(problem, launch, memory_, KeptKeysTable::bytes(problem)) {
    const std::int64_t heads = problem.heads;
    const std::int64_t strips = sums_dq(problem, launch, reduction) ? heads * strips_.per_head : 0;
    const std::int64_t sink_partials = problem.d.sinks ? heads * padded_strips() : 0;
    const auto partial_bytes = static_cast<std::int64_t>(
        SplitQWorkspace<float>::bytes(problem, launch.query_splits.count()));
    const auto table_bytes =
        static_cast<std::int64_t>(KeptKeysTable::bytes(problem) + key_tiles_.bytes());
    // Whole cache lines of dQ keep its reductions at full speed.
    dq_offset_ = ceil_div<std::int64_t>(table_bytes, 128) * 128;
    partials_offset_ = dq_offset_ + strips * strip_floats_ * 4;
    bias_offset_ = partials_offset_ + partial_bytes;
    terms_offset_ = bias_offset_ + BiasTiling(problem, launch).partial_bytes();
    semaphores_offset_ = terms_offset_ + heads * tiles_.per_head * tiles_.rows * kTermBytes;
    sinks_offset_ = semaphores_offset_ + heads * tiles_.per_head * 4;
    counters_offset_ = sinks_offset_ + sink_partials * 4;
  }

  // Whether any sequence needs the accumulator of dQ.
  static bool sums_dq(const Problem& problem, const Launch& launch, DqReduction reduction) {
    return reduction == DqReduction::kAtomic ||
           (reduction == DqReduction::kBulk &&
            (problem.keys > launch.kernel->key_tile || problem.cells));
  }

  [[nodiscard]] std::size_t bytes() const { return counters_offset_ + 3 * sizeof(unsigned); }
  [[nodiscard]] TW_INLINE const KeptKeysTable& kept_keys() const { return kept_keys_; }
  [[nodiscard]] TW_INLINE const KeyTileList& key_tiles() const { return key_tiles_; }
  [[nodiscard]] float* split_q_partials() const { return part<float>(partials_offset_); }
  [[nodiscard]] TW_INLINE float* bias_partials() const { return part<float>(bias_offset_); }
  [[nodiscard]] TW_INLINE int tile_rows() const { return tiles_.rows; }
  [[nodiscard]] TW_INLINE int strip_floats() const { return strip_floats_; }
  [[nodiscard]] TW_INLINE const Tiling& tiling() const { return tiling_; }
  // How many strips one head has, in all the tiling's tiles.
  [[nodiscard]] TW_INLINE std::int64_t padded_strips() const {
    return tiling_.size() * (tiles_.rows / kStripRows);
  }

  // A row of a sequence, whose first row in the tensor is `origin`.
  struct Place {
    int batch;
    int head;
    int origin;
    int row;
  };

  // Each of these three is of the strip or the tile that holds the row.
  [[nodiscard]] TW_INLINE float* dq_accumulator(Place at) const {
    return part<float>(dq_offset_) + strips_.index(at) * strip_floats_;
  }
  [[nodiscard]] TW_INLINE TermsAt terms(Place at) const {
    const std::int64_t offset = terms_offset_ + tiles_.index(at) * tiles_.rows * kTermBytes;
    return TermsAt::of(part<float>(offset), tiles_.rows);
  }
  // Counts the contributions to dQ that another key tile, or the postprocess, must wait for.
  [[nodiscard]] TW_INLINE unsigned* semaphore(Place at) const {
    return part<unsigned>(semaphores_offset_) + tiles_.index(at);
  }
  [[nodiscard]] TW_INLINE std::int64_t semaphores() const {
    return (sinks_offset_ - semaphores_offset_) / 4;
  }

  // Each strip's partial sum of d_sinks, by head and strip.
  [[nodiscard]] TW_INLINE float* sink_partials() const { return part<float>(sinks_offset_); }
  // The atomic counters from which blocks take their key tiles, and the dQ kernel its query tiles.
  [[nodiscard]] TW_INLINE unsigned* next_key_block() const {
    return part<unsigned>(counters_offset_);
  }
  [[nodiscard]] TW_INLINE unsigned* next_query_block() const { return next_key_block() + 1; }
  // Where dV has a kernel of its own, that takes its key tiles from this one.
  [[nodiscard]] TW_INLINE unsigned* next_value_block() const { return next_key_block() + 2; }

 private:
  static constexpr int kTermBytes = 16;

  // Numbers the tiles, or the strips, of all sequences. Leaving one to spare for each packed
  // sequence gives it a place that depends on its own offset alone.
  struct Numbering {
    int rows = 1;  // A power of two.
    int shift = 0;
    int spacing = 0;
    std::int64_t per_head = 0;

    Numbering(const Problem& problem, int height)
        : rows(height), shift(std::countr_zero(static_cast<unsigned>(rows))) {
      const Packing& packing = problem.packed_queries;
      spacing = packing.starts ? 1 : ceil_div(problem.queries, rows);
      per_head = std::int64_t{problem.batch} * spacing + (packing.starts ? packing.rows / rows : 0);
    }

    [[nodiscard]] TW_INLINE std::int64_t index(Place at) const {
      return at.head * per_head + std::int64_t{at.batch} * spacing + (at.origin >> shift) +
             (at.row >> shift);
    }
  };

  template <class T>
  [[nodiscard]] TW_INLINE T* part(std::int64_t offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  Numbering tiles_;
  Numbering strips_;
  int strip_floats_ = 0;
  Tiling tiling_;
  std::byte* memory_ = nullptr;
  KeptKeysTable kept_keys_;
  KeyTileList key_tiles_;
  std::int64_t dq_offset_ = 0;
  std::int64_t partials_offset_ = 0;
  std::int64_t bias_offset_ = 0;
  std::int64_t terms_offset_ = 0;
  std::int64_t semaphores_offset_ = 0;
  std::int64_t sinks_offset_ = 0;
  std::int64_t counters_offset_ = 0;
};

// What every kernel of the pass is told.
struct Backward {
  TypedProblem<float> problem;
  Workspace workspace;
  Sequences sequences;
  QuerySplits splits;
  SplitQWorkspace<float> partials;
  DqReduction reduction;
  DType dq_type;
  bool may_have_bias;  // Whether the main kernel takes one, which decides RowTerms::shift's form.
  bool rotates_walks;  // See RotatedWalk.
  int direct_keys;     // The main kernel writes dQ itself for a sequence of up to so many keys.
  // If not 0, this many key tiles add to every tile of dQ, and each raises its semaphore. A tile
  // can then be postprocessed on an idle SM while the main kernel's last wave still runs.
  unsigned contributions;

  Backward(const Problem& given, const Launch& launch, const LaunchContext& context,
           DqReduction dq_reduction)
      : problem(with_key_mask_apart(given)),
        workspace(given, launch, dq_reduction, context.workspace),
        sequences(given),
        splits(launch.query_splits),
        partials(given, splits, workspace.split_q_partials()),
        reduction(dq_reduction),
        dq_type(given.d.type),
        may_have_bias(launch.kernel->modifiers.may_have(kBiasModifier)),
        rotates_walks(gains_from_rotation(given, splits)),
        direct_keys(reduction == DqReduction::kBulk && !given.cells ? launch.kernel->key_tile : -1),
        contributions(reduction == DqReduction::kBulk && given.is_uniform()
                          ? ceil_div(given.keys, launch.kernel->key_tile)
                          : 0) {}

  [[nodiscard]] TW_INLINE Sequence sequence(int batch) const {
    return sequences.at(problem, batch);
  }

  // For the kernel that computes dK and dV.
  [[nodiscard]] Backward writing_partials() const {
    Backward result = *this;
    result.problem.d = partials.writing_partials(problem).d;
    return result;
  }

  [[nodiscard]] TW_INLINE bool writes_dq_directly(Interval key_rows) const {
    return key_rows.size() <= direct_keys;
  }

 private:
  // Jobs in phase wait for each other's stores of dQ. That costs up to 15%, and pays only if a
  // job's heads would overflow L2. In deterministic mode they would wait for every addition too.
  static bool gains_from_rotation(const Problem& problem, QuerySplits splits) {
    constexpr int kColumnsBeyondL2 = 512;
    const std::int64_t heads = smaller(problem.heads / larger(problem.kv_heads, 1), splits.heads);
    return problem.window_left != kUnbounded && !problem.deterministic && splits.across_rows == 1 &&
           heads * problem.head_size >= kColumnsBeyondL2;
  }
};

}  // namespace tw::cuda
