// What one workgroup of the forward kernel does: 128 rows against an interval of keys.
//
// A lane owns a row, and all that core knows of that row is the lane's TileCoord. So the rows need
// not be the queries of one head. In decoding they are GQA-packed: a few tokens of every head in a
// group.
#pragma once

#include "hip/isa.cuh"
#include "hip/policies.hpp"
#include "plan/launch.hpp"

namespace tw::hip {

struct ForwardArguments {
  TypedProblem<float> problem;
  QueryScheduler<unsigned> scheduler;
  DecodeTiling decode;
  SplitKvWorkspace<float> partials;
  unsigned first_workgroup = 0;

  ForwardArguments(const Problem& call, const Launch& launch, const LaunchContext& context)
      : problem(call),
        scheduler(query_scheduler(call, launch, kQueryTile)),
        decode(launch.decode),
        partials(call, launch.decode, context.workspace) {}
};

template <bool kCanDecode>
class Job {
 public:
  TW_DEVICE explicit Job(const ForwardArguments& arguments)
      : problem_(arguments.problem), decodes_(kCanDecode && arguments.decode.tokens != 0) {
    const unsigned index = arguments.first_workgroup + isa::workgroup_index();
    if (decodes_) {
      take_split(arguments.decode, index);
    } else {
      take_tile(arguments.scheduler, index);
    }
  }

  // The coordinates of one of the job's rows, counted from its first.
  [[nodiscard]] TW_DEVICE TileCoord coord(int row) const {
    if (!decodes_) return {batch, head_, first_row_ + row, 0};
    const GqaRow packed = GqaRow::of(problem_, kv_head, first_row_ + row);
    return {batch, packed.head, packed.token, 0};
  }

  // The queries that some of its rows belong to.
  [[nodiscard]] TW_DEVICE Interval queries(int first, int rows) const {
    return {coord(first).row, coord(first + rows - 1).row + 1};
  }

  static constexpr int kUnsplit = -1;

  int batch = 0;
  int kv_head = 0;
  Sequence sequence;     // With only the keys of the split.
  int split = kUnsplit;  // kUnsplit if the sequence has only one.
  bool idle = false;

 private:
  TW_DEVICE void take_tile(const QueryScheduler<unsigned>& scheduler, unsigned index) {
    const QueryBlock tile = scheduler[index];
    batch = tile.batch;
    head_ = tile.head;
    first_row_ = tile.first_row;
    kv_head = problem_.kv_head_of(tile.head);
    sequence = scheduler.sequence(problem_, batch);
    idle = scheduler.is_idle(problem_, tile);
  }

  // Neighbours read the same rows of the cache. The splits that few sequences have come last.
  TW_DEVICE void take_split(const DecodeTiling& decode, unsigned index) {
    const auto next_digit = [&](int base) TW_LAMBDA {
      const auto digit = static_cast<int>(index % base);
      index /= base;
      return digit;
    };
    first_row_ = next_digit(decode.row_tiles) * kQueryTile;
    kv_head = next_digit(problem_.kv_heads);
    batch = next_digit(problem_.batch);
    split = static_cast<int>(index);
    sequence = Sequence::of(problem_, batch);

    const int splits = decode.splits.count(sequence.keys);
    idle = sequence.queries > decode.tokens || split >= splits ||
           coord(0).row >= sequence.query_rows.size();
    if (splits == 1) {
      split = kUnsplit;
    } else {
      sequence.keys = decode.splits.keys_of(sequence.keys, split);
    }
  }

  const Problem& problem_;
  bool decodes_;
  int head_ = 0;
  int first_row_ = 0;
};

}  // namespace tw::hip
