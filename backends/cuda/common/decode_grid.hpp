// Which rows and keys each block of a decode kernel takes.
#pragma once

#include "core/decode.hpp"
#include "core/kernel_table.hpp"
#include "core/schedule.hpp"
#include "cuda/common/decode_tiles.hpp"

namespace tw::cuda {

// The rows of a tile go through `fold` heads, and then on to the next token.
struct DecodeJob {
  int batch;
  int first_head;
  int fold;
  int first_row;
  int piece;

  [[nodiscard]] TW_INLINE FoldedRow row(int index) const {
    return {(first_row + index) / fold, first_head + (first_row + index) % fold};
  }
  // How many of the tile's rows belong to the sequence's first `tokens`.
  [[nodiscard]] TW_INLINE int rows_of(int tokens) const {
    return clamped(tokens * fold - first_row, 0, kDecodeRows);
  }
};

// For the sequences that have few queries: heads are folded, and keys are cut.
class DecodeGrid {
 public:
  DecodeGrid() = default;

  DecodeGrid(const Problem& problem, const Kernel& kernel, const Device& device, void* workspace)
      : tokens(smaller(problem.queries, kMostDecodedQueries)),
        rows(std::int64_t{problem.batch} * tokens * problem.heads),
        row_tiles_(
            ceil_div<std::int64_t>(std::int64_t{tokens} * problem.group_size(), kDecodeRows)),
        jobs_(std::int64_t{problem.batch} * problem.kv_heads * row_tiles_) {
    pieces = {problem, jobs_, device.processors * kernel.blocks_per_processor, kernel.key_tile};
    partials = {problem, tokens, pieces, workspace};
  }

  [[nodiscard]] std::int64_t blocks() const { return jobs_ * pieces.most(); }

  // The heads of a key lie side by side in memory, so their blocks start together. Only long
  // sequences use the last pieces, so those go first.
  [[nodiscard]] TW_INLINE DecodeJob job(const Problem& problem, unsigned index) const {
    const auto next = [&](auto extent) TW_LAMBDA {
      const auto digit = static_cast<int>(index % static_cast<unsigned>(extent));
      index /= static_cast<unsigned>(extent);
      return digit;
    };
    const int first_row = next(row_tiles_) * kDecodeRows;
    const int first_head = next(problem.kv_heads) * problem.group_size();
    const int batch = next(problem.batch);
    return {batch, first_head, problem.group_size(), first_row,
            pieces.most() - 1 - static_cast<int>(index)};
  }

  int tokens = 0;  // The most that it takes of a sequence. Longer ones are another kernel's.
  std::int64_t rows = 0;
  Pieces pieces;
  Partials<float> partials;

 private:
  std::int64_t row_tiles_ = 0;
  std::int64_t jobs_ = 0;
};

}  // namespace tw::cuda
