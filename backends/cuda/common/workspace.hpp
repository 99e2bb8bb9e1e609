// The memory through which the kernels of a backward pass talk:
//
//   open_backward    works out each row's terms, and zeroes what must start from zero
//   the main kernel  owns keys, so dK and dV are its own; it adds its share of dQ to the sums,
//                    unless dQ has a kernel of its own
//   close_backward   turns the sums into dQ, and takes the gradients of the sinks and the bias
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/backward.hpp"
#include "core/kernel_table.hpp"
#include "core/tiling.hpp"

namespace tw::cuda {

inline constexpr int kStripRows = 16;  // The height of a warp's accumulator.

// The terms of one tile of rows. They take 16 bytes a row, of which plain kernels read half.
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
};

// Those of a fragment's rows, as differentiate_scores wants them.
template <class Fragment>
struct TermsOf {
  TermsAt first;

  [[nodiscard]] TW_INLINE float shift(int r) const { return first.shifts[Fragment::row_offset(r)]; }
  [[nodiscard]] TW_INLINE float delta(int r) const { return first.deltas[Fragment::row_offset(r)]; }
  [[nodiscard]] TW_INLINE std::uint64_t dropout_state(int r) const {
    return first.dropout_states[Fragment::row_offset(r)];
  }
};

template <int kRows, bool kModified>
struct alignas(16) TermTile {
  static constexpr int kBytes = kRows * (kModified ? 16 : 8);

  float words[kBytes / 4];

  [[nodiscard]] TW_INLINE TermsAt from(int row) { return TermsAt::of(words, kRows).from(row); }
};

// How the main kernel gets its shares of dQ into the sums. These stay in accumulator order, so that
// it needs no transpose: a strip is a run of 16 x 8 pieces, in which each lane has four floats.
enum class Summing : std::uint8_t {
  // A lane's four are 32 apart, so that a warp's addition covers one line. The sums start as zeros.
  kAtomic,
  // They are together. A tile's first share is stored and counted, so a count of 0 means zeros.
  kBulk,
  // There are no shares: dQ has a kernel of its own.
  kNone,
};
inline constexpr int kPieceFloats = 128;

class Workspace {
 public:
  Workspace(const Problem& problem, const Kernel& kernel, void* memory)
      : tiles_(problem, kernel.query_tile),
        strips_(problem, kStripRows),
        strip_floats_(kStripRows * kernel.head_size),
        tiling_(Tiling::of_queries(problem, kernel.query_tile)),
        memory_(static_cast<std::byte*>(memory)) {
    const std::int64_t heads = problem.heads;
    const std::int64_t sink_shares = problem.d.sinks ? heads * padded_strips() : 0;
    terms_offset_ = heads * strips_.per_head * strip_floats_ * 4;
    turns_offset_ = terms_offset_ + heads * tiles_.per_head * tiles_.rows * kTermBytes;
    sinks_offset_ = turns_offset_ + heads * tiles_.per_head * 4;
    claimed_offset_ = sinks_offset_ + sink_shares * 4;
  }

  [[nodiscard]] std::size_t bytes() const { return claimed_offset_ + 2 * sizeof(unsigned); }
  [[nodiscard]] TW_INLINE int tile_rows() const { return tiles_.rows; }
  [[nodiscard]] TW_INLINE int strip_floats() const { return strip_floats_; }
  [[nodiscard]] TW_INLINE const Tiling& tiling() const { return tiling_; }
  // Of a head, in all the tiling's tiles.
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

  // Of the strip or the tile that holds the row.
  [[nodiscard]] TW_INLINE float* sums(Place at) const {
    return part<float>(0) + strips_.index(at) * strip_floats_;
  }
  [[nodiscard]] TW_INLINE TermsAt terms(Place at) const {
    const std::int64_t offset = terms_offset_ + tiles_.index(at) * tiles_.rows * kTermBytes;
    return TermsAt::of(part<float>(offset), tiles_.rows);
  }
  // Counts the shares in its sums that another key tile, or close_backward, must know of.
  [[nodiscard]] TW_INLINE unsigned* turn(Place at) const {
    return part<unsigned>(turns_offset_) + tiles_.index(at);
  }
  [[nodiscard]] TW_INLINE std::int64_t turns() const { return (sinks_offset_ - turns_offset_) / 4; }

  // Each strip's share of d_sinks, by head and strip.
  [[nodiscard]] TW_INLINE float* sink_shares() const { return part<float>(sinks_offset_); }
  // How many key tiles blocks have claimed.
  [[nodiscard]] TW_INLINE unsigned* claimed() const { return part<unsigned>(claimed_offset_); }
  // Likewise tiles of rows, where dQ has a kernel of its own.
  [[nodiscard]] TW_INLINE unsigned* claimed_rows() const { return claimed() + 1; }

 private:
  static constexpr int kTermBytes = 16;

  // Numbers runs of rows, with each sequence starting a new one. Leaving one spare run for each
  // packed sequence gives it a place that depends on its own offset alone.
  struct Runs {
    int rows = 1;  // A power of two.
    int shift = 0;
    int spacing = 0;
    std::int64_t per_head = 0;

    Runs(const Problem& problem, int run_rows)
        : rows(run_rows), shift(std::countr_zero(static_cast<unsigned>(rows))) {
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

  Runs tiles_;
  Runs strips_;
  int strip_floats_ = 0;
  Tiling tiling_;
  std::byte* memory_ = nullptr;
  std::int64_t terms_offset_ = 0;
  std::int64_t turns_offset_ = 0;
  std::int64_t sinks_offset_ = 0;
  std::int64_t claimed_offset_ = 0;
};

// What every kernel of the pass is told.
struct Backward {
  TypedProblem<float> problem;
  Workspace workspace;
  Summing summing;
  bool modified;  // The main kernel's kind, which decides the form of RowTerms::shift.
  // If not 0, every tile of rows gets this many shares and counts them all. It can then be closed
  // while the main kernel's last wave still runs, on the multiprocessors that have no part in that.
  unsigned counted_shares;

  Backward(const Problem& given, const Kernel& kernel, void* memory, Summing way)
      : problem(given),
        workspace(given, kernel, memory),
        summing(way),
        modified(kernel.modified),
        counted_shares(way == Summing::kBulk && given.is_uniform()
                           ? ceil_div(given.keys, kernel.key_tile)
                           : 0) {}
};

void open_backward(const Backward& pass, void* stream);
void close_backward(const Backward& pass, void* stream);
void differentiate_bias(const Backward& pass, void* stream);

// Loads their kernels on the current device.
void load_row_kernels();
void load_bias_kernels();

}  // namespace tw::cuda
