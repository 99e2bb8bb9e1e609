// What one workgroup of the forward kernel does: 128 rows against an interval of keys.
//
// A lane owns a row, and all that core knows of that row is the lane's Corner. So the rows need not
// be the queries of one head. In decoding they are a few tokens of every head in a group.
#pragma once

#include "core/schedule.hpp"
#include "hip/decoding.hpp"
#include "hip/isa.cuh"

namespace tw::hip {

struct ForwardArguments {
  TypedProblem<float> problem;
  Schedule<unsigned> schedule;
  Decoding decoding;
  unsigned first_workgroup = 0;

  // The launch decodes if its plan has a decoder.
  ForwardArguments(const Problem& call, const Plan& plan, const Launch& launch)
      : problem(call), schedule(call, kQueryTile, launch.device.processors) {
    if (plan.decoder != nullptr) decoding = {call, *plan.decoder, launch.device, launch.workspace};
  }
};

template <bool kCanDecode>
class Job {
 public:
  TW_DEVICE explicit Job(const ForwardArguments& arguments)
      : problem_(arguments.problem), decodes_(kCanDecode && arguments.decoding.tokens != 0) {
    const unsigned index = arguments.first_workgroup + isa::workgroup_index();
    if (decodes_) {
      take_piece(arguments.decoding, index);
    } else {
      take_tile(arguments.schedule[index]);
    }
  }

  // Of one of the job's rows, counted from its first.
  [[nodiscard]] TW_DEVICE Corner corner(int row) const {
    if (!decodes_) return {batch, head_, first_row_ + row, 0};
    const FoldedRow folded = FoldedRow::of(problem_, kv_head, first_row_ + row);
    return {batch, folded.head, folded.token, 0};
  }

  // The queries that some of its rows belong to.
  [[nodiscard]] TW_DEVICE Interval queries(int first, int rows) const {
    return {corner(first).row, corner(first + rows - 1).row + 1};
  }

  static constexpr int kWhole = -1;

  int batch = 0;
  int kv_head = 0;
  Sequence sequence;   // With only the keys of the piece.
  int piece = kWhole;  // Of a sequence that is cut.
  bool idle = false;

 private:
  TW_DEVICE void take_tile(QueryTile tile) {
    batch = tile.batch;
    head_ = tile.head;
    first_row_ = tile.first_row;
    kv_head = problem_.kv_head_of(tile.head);
    sequence = Sequence::of(problem_, batch);
    idle = is_idle(problem_, tile);
  }

  // Neighbours read the same rows of the cache. The pieces that few sequences have come last.
  TW_DEVICE void take_piece(const Decoding& decoding, unsigned index) {
    const auto next_digit = [&](int base) TW_LAMBDA {
      const auto digit = static_cast<int>(index % base);
      index /= base;
      return digit;
    };
    first_row_ = next_digit(decoding.tiles) * kQueryTile;
    kv_head = next_digit(problem_.kv_heads);
    batch = next_digit(problem_.batch);
    piece = static_cast<int>(index);
    sequence = Sequence::of(problem_, batch);

    const int pieces = decoding.pieces.count(sequence.keys);
    idle = sequence.queries > kMostDecodedQueries || piece >= pieces ||
           corner(0).row >= sequence.query_rows.size();
    if (pieces == 1) {
      piece = kWhole;
    } else {
      sequence.keys = decoding.pieces.piece(sequence.keys, piece);
    }
  }

  const Problem& problem_;
  bool decodes_;
  int head_ = 0;
  int first_row_ = 0;
};

}  // namespace tw::hip
