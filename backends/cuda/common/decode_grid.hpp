// Which rows and keys each block of a decode kernel takes.
#pragma once

#include "core/decode.hpp"
#include "core/kernel_table.hpp"
#include "cuda/common/decode_tiles.hpp"

namespace tw::cuda {

// The rows of a tile go through `fold` heads, and then on to the next token.
struct DecodeJob {
  int batch;
  int kv_head;
  int first_head;
  Divisor fold;
  int first_row;
  int piece;

  [[nodiscard]] TW_INLINE FoldedRow row(int index) const {
    const auto [token, head] = fold.divide(first_row + index);
    return {token, first_head + head};
  }
  // How many of the tile's rows belong to the sequence's first `tokens`.
  [[nodiscard]] TW_INLINE int rows_of(int tokens) const {
    return clamped(tokens * fold.value() - first_row, 0, kDecodeRows);
  }
};

// For the sequences that have few queries: heads are folded, and keys are cut.
//
// Each of a sequence's usual pieces has a block of its own. Only the device knows which sequences
// have more, and in a large cache most do not, so blocks for all those pieces would mostly be
// empty. Instead one wave of spare blocks goes first, and deals them out (decode_jobs.cuh).
class DecodeGrid {
 public:
  DecodeGrid() = default;

  DecodeGrid(const Problem& problem, const Kernel& kernel, const Device& device, void* workspace)
      : tokens(smaller(problem.queries, kMostDecodedQueries)),
        rows(std::int64_t{problem.batch} * tokens * problem.heads),
        batch_(problem.batch),
        kv_heads_(problem.kv_heads),
        group_(problem.group_size()),
        row_tiles_(static_cast<int>(
            ceil_div<std::int64_t>(std::int64_t{tokens} * group_.value(), kDecodeRows))) {
    const int workers = device.processors * kernel.blocks_per_processor;
    const std::int64_t tiles = std::int64_t{problem.kv_heads} * row_tiles_.value();
    pieces = {problem, problem.batch * tiles, workers, kernel.key_tile};
    partials = {problem, tokens, pieces, workspace};
    const std::int64_t most_extra = std::int64_t{problem.batch} * (pieces.most() - pieces.usual());
    spares = static_cast<int>(smaller(larger<std::int64_t>(workers / tiles, 1), most_extra));
    const auto all_heads = larger<std::int64_t>(std::int64_t{problem.batch} * problem.heads, 1);
    gatherers =
        static_cast<int>(clamped<std::int64_t>(kDecodeWarps * workers / all_heads, 1, tokens));
    blocks = (spares + std::int64_t{problem.batch} * pieces.usual()) * tiles;
  }

  // The heads of a key lie side by side in memory, so their blocks start together. A spare block's
  // piece is negative: its number less `spares`.
  [[nodiscard]] TW_INLINE DecodeJob job(unsigned block) const {
    const auto [head_index, row_tile] = row_tiles_.divide(static_cast<int>(block));
    const auto [turn, kv_head] = kv_heads_.divide(head_index);
    const auto [piece, batch] =
        turn < spares ? Divisor::Result{turn - spares, 0} : batch_.divide(turn - spares);
    return {batch, kv_head, kv_head * group_.value(), group_, row_tile * kDecodeRows, piece};
  }

  int tokens = 0;     // The most that it takes of a sequence. Longer ones are another kernel's.
  int spares = 0;     // For each tile of each KV head.
  int gatherers = 1;  // The warps that share a head's tokens. Most find nothing to do, so few.
  std::int64_t rows = 0;
  std::int64_t blocks = 0;
  Pieces pieces;
  Partials<float> partials;

 private:
  Divisor batch_, kv_heads_, group_, row_tiles_;
};

}  // namespace tw::cuda
