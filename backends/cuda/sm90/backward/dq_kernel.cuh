// A warp-specialised kernel for dQ alone, shaped like a forward pass: a block holds 128 rows of Q
// and dO, and K and V stream past. Each consumer has 64 of the rows, and needs nothing of the
// other:
//
//   dP = dO V   S = Q K   S, dP -> dS   dQ += dS K
//
// It repeats two of the main kernel's GEMMs. Where a block has registers for the dK and dV of only
// 64 keys, that costs less than reducing so many contributions to dQ in L2.
#pragma once

#include "cuda/key_mask/apply.cuh"
#include "cuda/sm90/backward/clean_loader.cuh"
#include "cuda/sm90/backward/state.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/tile/cell_walk.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/prefetch.cuh"

namespace tw::sm90 {

inline constexpr int kDqJobRows = kBackwardConsumers * kGroupRows;

struct DqArguments {
  CUtensorMap q, k, v, d_out;
  cuda::Backward pass;
  QueryScheduler<unsigned> scheduler;
  bool has_maps;
};

template <int kKeyTile>
struct DqJob : QueryBlock {
  TileWalk<kKeyTile> walk;  // Under a block mask it only counts the tiles.
  Sequence sequence;
  Interval holes;  // The keys for which a key mask must be read.
};

// Under a block mask: a key tile, and each consumer's entry in the table.
struct DqCells {
  int key;
  int entries[kBackwardConsumers];
};

template <class Config>
struct DqShared {
  static constexpr int kKeySlots = Config::kHeadSize > 192 ? 3 : 5;
  using Job = DqJob<Config::kKeyTile>;
  using QueryTile = cuda::SharedTile<typename Config::Element, kDqJobRows, Config::kHeadSize>;
  using DOutTile = cuda::SharedTile<typename Config::Element, kDqJobRows, Config::kValueSize>;

  DOutTile d_out;  // This and the next are the two stages of row_pipeline.
  QueryTile q;
  typename Config::KeyTile keys[kKeySlots];        // Each tile's V and then its K.
  DqCells cells[Config::kSparse ? kKeySlots : 1];  // Of the tile in each stage.
  JobRing<Job> jobs;
  Pipeline<2> row_pipeline;
  Pipeline<kKeySlots> key_pipeline;
  ptx::MBarrier ragged_landed[2];  // For each loading warp.

  TW_DEVICE auto& values(int slot) { return cuda::as_tile<typename Config::ValueTile>(keys[slot]); }

  TW_DEVICE void init_barriers() {
    jobs.init(kConsumerWarps + 1);
    row_pipeline.init(kConsumerWarps, CleanLoader::kArrivals);
    key_pipeline.init(kConsumerWarps, CleanLoader::kArrivals);
    for (ptx::MBarrier& landed : ragged_landed) landed.init(1);
    ptx::fence_async_proxy();
  }
};

template <class Config>
class DqProducer {
 public:
  TW_DEVICE DqProducer(const DqArguments& arguments, DqShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.pass.problem), shared_(shared) {}

  TW_DEVICE void run(int warp) {
    if (warp == 0) schedule_and_load_keys();
    if (warp == 1) load_rows();
    if (warp == 2) {
      ptx::wait_for_previous_grid();
      ptx::start_next_grid();  // The main kernel takes the preprocess as finished.
    }
  }

 private:
  using Job = typename DqShared<Config>::Job;

  TW_DEVICE void schedule_and_load_keys() {
    CleanLoader loader(shared_.ragged_landed[0]);
    PipelineState<DqShared<Config>::kKeySlots> slot;
    const auto load_keys = [&](const Job& job) TW_LAMBDA {
      const int kv_head = arguments_.scheduler.kv_head_of(job.head);
      const auto keys = SequenceSource::of_keys(problem_, job);
      for_each_tile(job, [&](DqCells tile) TW_LAMBDA {
        const TileSource from = keys.tile(kv_head, tile.key);
        const auto load = [&](auto& stage, const CUtensorMap& map) TW_LAMBDA {
          ptx::MBarrier& full = shared_.key_pipeline.acquire(slot);
          if constexpr (Config::kSparse) {
            if (ptx::elect_one()) shared_.cells[slot.stage] = tile;
            __syncwarp();
          }
          loader.load_tile(stage, map, from, full, ptx::L2Policy::kNormal);
          slot.advance();
        };
        load(shared_.values(slot.stage), arguments_.v);
        load(shared_.keys[slot.stage], arguments_.k);
      });
    };
    JobClaims claims(arguments_.pass.workspace.next_query_block(), arguments_.scheduler.size());
    shared_.jobs.lead([&](Job& job) TW_LAMBDA { return claim(claims, job); }, load_keys);
  }

  [[nodiscard]] TW_DEVICE SeenCells cells_seen_by(QueryBlock tile) const {
    return problem_.cells.seen_by(kCellRows, problem_.cells.mask_of(tile.batch, tile.head),
                                  Interval{0, kDqJobRows} + tile.first_row);
  }

  template <class Body>
  TW_DEVICE void for_each_tile(const Job& job, Body body) const {
    if constexpr (Config::kSparse) {
      using Walk = cuda::CellWalk<Order::kAscending>;
      const CellMap& map = problem_.cells;
      int own[kBackwardConsumers]{};
      const auto look_up = [&](int key) TW_LAMBDA {
        TW_UNROLL
        for (int i = 0; i < kBackwardConsumers; ++i)
          own[i] =
              map.cell_at(map.mask_of(job.batch, job.head), job.first_row + i * kGroupRows, key);
      };
      Walk walk(job.sequence.keys_seen_by_any(Interval{0, kDqJobRows} + job.first_row));
      for (int left = job.walk.remaining(); left > 0; --left) {
        DqCells tile{.key = walk.next([&]() TW_LAMBDA { return cells_seen_by(job); }, look_up)};
        TW_UNROLL
        for (int i = 0; i < kBackwardConsumers; ++i) {
          tile.entries[i] = Walk::of_cell(tile.key, own[i]);
          cuda::prefetch_pattern(map, tile.entries[i], kCellRows);
        }
        body(tile);
      }
    } else {
      for (auto walk = job.walk; !walk.done(); walk.advance()) body({.key = walk.first()});
    }
  }

  TW_DEVICE bool claim(JobClaims& claims, Job& job) const {
    for (unsigned index = 0; claims.take(index);) {
      const QueryBlock tile = arguments_.scheduler[index];
      Sequence sequence = arguments_.pass.sequence(tile.batch);
      if (tile.first_row >= sequence.query_rows.size()) continue;
      const Interval holes = arguments_.pass.workspace.kept_keys().trim(sequence, tile.batch);
      const Interval rows = Interval{0, kDqJobRows} + tile.first_row;
      Interval keys = sequence.keys_seen_by_any(rows);
      if constexpr (Config::kSparse) keys = {0, cells_seen_by(tile).count(keys) * kCellSide};
      job = {tile, TileWalk<Config::kKeyTile>::over(keys, Config::kKeyTile), sequence, holes};
      return true;
    }
    return false;
  }

  // The stages are not empty until the last job ends, so the tiles are prefetched into L2.
  TW_DEVICE void load_rows() {
    CleanLoader loader(shared_.ragged_landed[1]);
    PipelineState<2> slot;
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      if (job.walk.done()) return;
      const TileSource from =
          SequenceSource::of_queries(problem_, job).tile(job.head, job.first_row);
      if (ptx::elect_one()) {
        prefetch_tile<decltype(shared_.d_out)>(arguments_.d_out, from.corner);
        prefetch_tile<decltype(shared_.q)>(arguments_.q, from.corner);
      }
      const auto load = [&](auto& tile, const CUtensorMap& map) TW_LAMBDA {
        loader.load_tile(tile, map, from, shared_.row_pipeline.acquire(slot),
                         ptx::L2Policy::kEvictFirst);
        slot.advance();
      };
      load(shared_.d_out, arguments_.d_out);
      load(shared_.q, arguments_.q);
    });
  }

  const DqArguments& arguments_;
  const Problem& problem_;
  DqShared<Config>& shared_;
};

template <class Config>
class DqConsumer {
 public:
  TW_DEVICE DqConsumer(const DqArguments& arguments, DqShared<Config>& shared, int group)
      : pass_(arguments.pass),
        problem_(arguments.pass.problem),
        shared_(shared),
        group_row_(group * kGroupRows) {}

  TW_DEVICE void run() {
    ptx::wait_for_previous_grid();  // The preprocess, for the RowTerms.
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      const int row = job.first_row + group_row_ + warp_row() + cuda::lane_row();
      const Terms terms = terms_of(job, row);
      d_queries_ = {};
      const auto walk = cuda::uniform(job.walk);
      if (!walk.done()) main_loop(job, walk, terms, row);
      d_queries_.scale(problem_.typed_scale);
      cuda::store_rows<Element>(
          d_queries_, problem_.d.type,
          {problem_.d.q, job.batch, job.head, job.sequence.query_rows, {0, problem_.head_size}},
          row);
    });
  }

 private:
  using Element = typename Config::Element;
  using Job = typename DqShared<Config>::Job;
  using Scores = cuda::Accumulator<1, Config::kKeyTile>;
  using KeySlot = PipelineState<DqShared<Config>::kKeySlots>;

  using Terms = cuda::HeldTerms<Scores>;

  [[nodiscard]] TW_DEVICE Terms terms_of(const Job& job, int row) const {
    const Interval owned = job.sequence.query_rows;
    Terms terms{};
    if (job.first_row + group_row_ >= job.sequence.queries) return terms;
    const cuda::TermsAt stored =
        pass_.workspace.terms({job.batch, job.head, owned.begin, row}).from(row % kGroupRows);
    for_each_row<Scores>([&](int r) TW_LAMBDA {
      terms.read(r, stored.from(Scores::row_offset(r)),
                 Config::kMayDrop && problem_.dropout.threshold != 0);
    });
    return terms;
  }

  TW_DEVICE void main_loop(const Job& job, TileWalk<Config::kKeyTile> walk, const Terms& terms,
                           int row) {
    const Interval rows = Interval{0, kGroupRows} + job.first_row + group_row_;
    const Interval seen = cuda::uniform(job.sequence.keys_seen_by_any(rows));
    const Interval unmasked =
        cuda::uniform(cuda::clear_of(job.holes, job.sequence.keys_seen_by_all(rows)));
    const PipelineState<2> d_out{0, row_phase_};
    const PipelineState<2> q{1, row_phase_};
    for (const int tiles = walk.remaining(); !walk.done(); walk.advance()) {
      const bool last = walk.is_last();
      const KeySlot v = next_slot();
      const KeySlot k = next_slot();
      const auto await = [&](PipelineState<2> held, KeySlot passing) TW_LAMBDA {
        if (walk.remaining() == tiles) shared_.row_pipeline.wait(held);
        shared_.key_pipeline.wait(passing);
      };
      const auto release_values = [&]() TW_LAMBDA {
        __syncwarp();
        shared_.key_pipeline.release(v);
        if (last) shared_.row_pipeline.release(d_out);
      };

      await(d_out, v);
      const int key = Config::kSparse ? cuda::uniform(shared_.cells[v.stage].key) : walk.first();
      const int cell = Config::kSparse
                           ? cuda::uniform(shared_.cells[v.stage].entries[group_row_ / kGroupRows])
                           : kFullCell;
      const Interval keys = Interval{0, Config::kKeyTile} + key;
      if constexpr (Config::kValuesInRegisters) {
        if (walk.remaining() == tiles) take_operand(d_out_, shared_.d_out, group_row_);
      }
      if (TW_RARELY(keys.within(seen).empty() || cell == kEmptyCell)) {
        release_values();
        await(q, k);
        if (last) shared_.row_pipeline.release(q);
        shared_.key_pipeline.release(k);
        continue;
      }
      Scores scores;
      Scores gradients;
      if constexpr (Config::kValuesInRegisters) {
        issue_nt(gradients, d_out_, shared_.values(v.stage));
      } else {
        issue_nt(gradients, shared_.d_out, group_row_, shared_.values(v.stage));
      }
      await(q, k);
      issue_nt(scores, shared_.q, group_row_, shared_.keys[k.stage]);
      ptx::wgmma_wait<1>();
      ptx::pin(gradients.blocks[0]);
      release_values();
      ptx::wgmma_wait<0>();
      ptx::pin(scores.blocks[0]);
      if (last) shared_.row_pipeline.release(q);

      const TileCoord at{job.batch, job.head, row, key + cuda::lane_column()};
      const auto mask = [&]() TW_LAMBDA {
        finish_softcap<Config>(gradients.blocks[0]);
        cuda::mask_tile(scores, problem_, job.sequence, job.holes, Tile::of(keys, unmasked), at);
        if (TW_RARELY(cell != kFullCell && problem_.cells.has_patterns()))
          mask_by_cell(scores, problem_.cells, cell, at);
      };
      differentiate_scores<Element, Config::kModifiers>(
          scores, gradients, terms, problem_, job.sequence.q_offset, at, mask, []() TW_LAMBDA {},
          Config::kSparse && problem_.cells.is_summary() && cell == kFullCell ? kMaskModifier : 0);
      ptx::Matrices rounded[Scores::kSteps];
      round_into<Element>(rounded, gradients);
      gemm_nn(d_queries_, rounded, shared_.keys[k.stage]);
      shared_.key_pipeline.release(k);
    }
    row_phase_ ^= 1;
  }

  TW_DEVICE KeySlot next_slot() {
    const KeySlot slot = key_slot_;
    key_slot_.advance();
    return slot;
  }

  const cuda::Backward& pass_;
  const TypedProblem<float>& problem_;
  DqShared<Config>& shared_;
  const int group_row_;

  std::uint32_t row_phase_ = 0;
  KeySlot key_slot_;
  ptx::Matrices d_out_[Config::kValuesInRegisters ? Config::kValueSize / 16 : 1];
  cuda::Accumulator<1, Config::kHeadSize> d_queries_;
};

}  // namespace tw::sm90
