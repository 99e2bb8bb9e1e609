// A kernel for dQ alone, shaped like a forward pass: a block holds 128 rows of Q and dO, and K and
// V stream past. Each consumer has 64 of the rows, and needs nothing of the other:
//
//   dP = dO V   S = Q K   S, dP -> dS   dQ += dS K
//
// It repeats two of the key kernel's products. Where a block has room for only 64 keys' dK and dV,
// that costs less than adding up their shares of dQ in L2.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/backward_state.cuh"

namespace tw::sm90 {

inline constexpr int kQueryJobRows = kBackwardConsumers * kGroupRows;

struct QueryArguments {
  CUtensorMap q, k, v, d_out;
  cuda::Backward pass;
  Schedule<unsigned> schedule;
};

struct QueryJob : QueryTile {
  Interval keys;  // From the start of a tile.
  Sequence sequence;
};

template <class Config>
struct QueryShared {
  static constexpr int kKeySlots = 3;
  using RowTile = cuda::SharedTile<kQueryJobRows, Config::kHeadSize>;

  RowTile rows[2];                           // dO, then Q: the order of use.
  typename Config::KeyTile keys[kKeySlots];  // Each step's V, then its K.
  JobRing<QueryJob> jobs;
  Pipeline<2> row_pipeline;
  Pipeline<kKeySlots> key_pipeline;
  ptx::MBarrier ragged_landed[2];  // For each loading warp.

  TW_DEVICE void init_barriers() {
    jobs.init(kConsumerWarps + 1);
    row_pipeline.init(kConsumerWarps);
    key_pipeline.init(kConsumerWarps);
    for (ptx::MBarrier& landed : ragged_landed) landed.init(1);
    ptx::fence_async_proxy();
  }
};

template <class Config>
class QueryProducer {
 public:
  TW_DEVICE QueryProducer(const QueryArguments& arguments, QueryShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.pass.problem), shared_(shared) {}

  TW_DEVICE void run(int warp) {
    if (warp == 0) schedule_and_load_keys();
    if (warp == 1) load_rows();
  }

 private:
  TW_DEVICE void schedule_and_load_keys() {
    CleanLoader loader(shared_.ragged_landed[0]);
    Cursor<QueryShared<Config>::kKeySlots> slot;
    const auto load_keys = [&](const QueryJob& job) TW_LAMBDA {
      const int kv_head = problem_.kv_head_of(job.head);
      for (int key = job.keys.begin; key < job.keys.end; key += Config::kKeyTile) {
        const ptx::BoxCorner at{0, job.sequence.key_rows.begin + key, kv_head, job.batch};
        for (int tensor = 0; tensor < 2; ++tensor, slot.advance()) {
          loader.load_tile(shared_.keys[slot.stage], tensor == 0 ? arguments_.v : arguments_.k, at,
                           {job.sequence.keys + -key, problem_.packed_keys.rows - at.row},
                           shared_.key_pipeline.acquire(slot), ptx::L2Policy::kNormal);
        }
      }
    };
    shared_.jobs.lead([&](QueryJob& job) TW_LAMBDA { return claim(job); }, load_keys);
  }

  TW_DEVICE bool claim(QueryJob& job) const {
    for (;;) {
      const unsigned index = atomicAdd(arguments_.pass.workspace.claimed_rows(), 1U);
      if (index >= arguments_.schedule.size()) return false;
      const QueryTile tile = arguments_.schedule[index];
      const Sequence sequence = Sequence::of(problem_, tile.batch);
      if (tile.first_row >= sequence.query_rows.size()) continue;
      Interval keys = sequence.keys_seen_by_any(Interval{0, kQueryJobRows} + tile.first_row);
      if (!keys.empty()) keys.begin -= keys.begin % Config::kKeyTile;
      job = {tile, keys, sequence};
      return true;
    }
  }

  // The buffers are free only when the last job ends, so L2 holds the tiles until then.
  TW_DEVICE void load_rows() {
    using RowTile = typename QueryShared<Config>::RowTile;
    CleanLoader loader(shared_.ragged_landed[1]);
    Cursor<2> slot;
    shared_.jobs.follow([&](const QueryJob& job) TW_LAMBDA {
      if (job.keys.empty()) return;
      const ptx::BoxCorner at{0, job.sequence.query_rows.begin + job.first_row, job.head,
                              job.batch};
      if (ptx::elect_one()) {
        prefetch_tile<RowTile>(arguments_.d_out, at);
        prefetch_tile<RowTile>(arguments_.q, at);
      }
      const LiveRows rows{job.sequence.rows_seeing_any(job.sequence.keys) + -job.first_row,
                          problem_.packed_queries.rows - at.row};
      for (int tensor = 0; tensor < 2; ++tensor, slot.advance()) {
        loader.load_tile(shared_.rows[tensor], tensor == 0 ? arguments_.d_out : arguments_.q, at,
                         rows, shared_.row_pipeline.acquire(slot), ptx::L2Policy::kEvictFirst);
      }
    });
  }

  const QueryArguments& arguments_;
  const Problem& problem_;
  QueryShared<Config>& shared_;
};

template <class Config>
class QueryConsumer {
 public:
  TW_DEVICE QueryConsumer(const QueryArguments& arguments, QueryShared<Config>& shared, int group)
      : pass_(arguments.pass),
        problem_(arguments.pass.problem),
        shared_(shared),
        group_row_(group * kGroupRows) {}

  TW_DEVICE void run() {
    shared_.jobs.follow([&](const QueryJob& job) TW_LAMBDA {
      const int row = job.first_row + group_row_ + warp_row() + cuda::lane_row();
      const Terms terms = terms_of(job, row);
      sums_ = {};
      if (const Interval keys = uniform(job.keys); !keys.empty()) take_steps(job, keys, terms, row);
      sums_.scale(problem_.typed_scale);
      cuda::store_rows<Element>(
          sums_, problem_.d.type,
          {problem_.d.q, job.batch, job.head, job.sequence.query_rows, {0, problem_.head_size}},
          row);
    });
  }

 private:
  using Element = typename Config::Element;
  using Scores = cuda::Accumulator<1, Config::kKeyTile>;
  using KeySlot = Cursor<QueryShared<Config>::kKeySlots>;

  struct Terms {
    PerRow<Scores> shifts;
    PerRow<Scores> deltas;

    [[nodiscard]] TW_DEVICE float shift(int r) const { return shifts[r]; }
    [[nodiscard]] TW_DEVICE float delta(int r) const { return deltas[r]; }
  };

  [[nodiscard]] TW_DEVICE Terms terms_of(const QueryJob& job, int row) const {
    const Interval owned = job.sequence.query_rows;
    Terms terms{};
    if (job.first_row + group_row_ >= owned.size()) return terms;
    const cuda::TermsOf<Scores> stored{
        pass_.workspace.terms({job.batch, job.head, owned.begin, row}).from(row % kGroupRows)};
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      terms.shifts[r] = stored.shift(r);
      terms.deltas[r] = stored.delta(r);
    });
    return terms;
  }

  TW_DEVICE void take_steps(const QueryJob& job, Interval keys, const Terms& terms, int row) {
    const Interval rows = Interval{0, kGroupRows} + job.first_row + group_row_;
    const Interval seen = uniform(job.sequence.keys_seen_by_any(rows));
    const Interval unmasked = uniform(job.sequence.keys_seen_by_all(rows));
    const Cursor<2> d_out{0, row_lap_};
    const Cursor<2> q{1, row_lap_};
    for (int key = keys.begin; key < keys.end; key += Config::kKeyTile) {
      const Interval tile = Interval{0, Config::kKeyTile} + key;
      const bool last = tile.end >= keys.end;
      const KeySlot v = next_slot();
      const KeySlot k = next_slot();
      const auto await = [&](Cursor<2> held, KeySlot passing) TW_LAMBDA {
        if (key == keys.begin) shared_.row_pipeline.wait(held);
        shared_.key_pipeline.wait(passing);
      };
      const auto release_values = [&]() TW_LAMBDA {
        shared_.key_pipeline.release(v);
        if (last) shared_.row_pipeline.release(d_out);
      };

      await(d_out, v);
      if (TW_RARELY(tile.within(seen).empty())) {
        release_values();
        await(q, k);
        if (last) shared_.row_pipeline.release(q);
        shared_.key_pipeline.release(k);
        continue;
      }
      Scores scores;
      Scores gradients;
      issue_dots<Element>(gradients, shared_.rows[0], group_row_, shared_.keys[v.stage]);
      await(q, k);
      issue_dots<Element>(scores, shared_.rows[1], group_row_, shared_.keys[k.stage]);
      ptx::wgmma_wait<1>();
      ptx::pin(gradients.blocks[0]);
      release_values();
      ptx::wgmma_wait<0>();
      ptx::pin(scores.blocks[0]);
      if (last) shared_.row_pipeline.release(q);

      const Corner at{job.batch, job.head, row, key + cuda::lane_column()};
      differentiate_scores<Element, false>(
          scores, gradients, terms, problem_, job.sequence.q_offset, at,
          [&]() TW_LAMBDA { hide_unseen(scores, job.sequence, tile, unmasked, at); },
          []() TW_LAMBDA {});
      ptx::Matrices rounded[Scores::kSteps];
      round_into<Element>(rounded, gradients);
      finish_weighted_rows<Element>(sums_, rounded, shared_.keys[k.stage]);
      shared_.key_pipeline.release(k);
    }
    row_lap_ ^= 1;
  }

  TW_DEVICE KeySlot next_slot() {
    const KeySlot slot = key_slot_;
    key_slot_.advance();
    return slot;
  }

  const cuda::Backward& pass_;
  const TypedProblem<float>& problem_;
  QueryShared<Config>& shared_;
  const int group_row_;

  std::uint32_t row_lap_ = 0;
  KeySlot key_slot_;
  cuda::Accumulator<1, Config::kHeadSize> sums_;
};

}  // namespace tw::sm90
