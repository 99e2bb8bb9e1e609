// How much work a sequence is, which both of the serving kernel's schedulers start from.
#pragma once

#include "core/top_k.hpp"
#include "cuda/sm90/serving/schedule.hpp"
#include "cuda/tile/accumulator.cuh"

namespace tw::sm90 {

struct alignas(16) SequenceWork {
  int row_tiles;  // Of one KV head.
  int rows;       // Of all heads.
  float longest;  // The key tiles of its longest row tile,
  float typical;  // and of its middle one.

  TW_DEVICE static SequenceWork of(const ServingArguments& arguments, int batch) {
    const Sequence sequence = walked_sequence(arguments.problem, batch);
    const int tokens = sequence.query_rows.size();
    const int tile_tokens = arguments.group.divide(arguments.tile_rows.value() - 1).quotient + 1;
    const auto tiles_of = [](int count, const Divisor& tile)
                              TW_LAMBDA { return tile.divide(count + tile.value() - 1).quotient; };
    const auto key_tiles_from = [&](int token) TW_LAMBDA {
      const int keys = sequence.keys_seen_by_any({token, token + tile_tokens}).size();
      return static_cast<float>(tiles_of(keys, arguments.key_tile));
    };
    const int last = larger(sequence.queries - tile_tokens, 0);
    const float typical = key_tiles_from(last / 2);
    return {tiles_of(tokens * arguments.group.value(), arguments.tile_rows),
            tokens * arguments.problem.heads, ptx::Math::max(typical, key_tiles_from(last)),
            typical};
  }

  [[nodiscard]] TW_DEVICE int invariant_splits(const ServingArguments& arguments) const {
    return InvariantSplits::count(static_cast<int>(longest) * arguments.key_tile.value(), rows);
  }
};

}  // namespace tw::sm90
