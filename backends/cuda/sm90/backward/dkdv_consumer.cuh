// The schedule of the backward kernel where dQ has a kernel of its own. Both consumers have the
// same 64 keys, and run the same loop on different operands:
//
//   consumer 1   S = K Q     S -> P           dV += P dO
//                                 |
//   consumer 2   dP = V dO        +-> dS      dK += dS Q
//
// So each GEMM has its full width, and its A operand in registers. Only P is exchanged, in fp32.
// It goes times the derivative of any softcap, and negated where dropout has dropped it.
#pragma once

#include "cuda/sm90/backward/row_cursor.cuh"
#include "cuda/sm90/gemm.cuh"
#include "cuda/tile/epilogue.cuh"

namespace tw::sm90 {

template <class Config>
class DkDvConsumer {
 public:
  static_assert(Config::kKeySlots == 2);

  TW_DEVICE DkDvConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                         int group)
      : problem_(arguments.pass.problem), shared_(shared), group_(group) {}

  TW_DEVICE void run() { group_ == 0 ? run_as<true>() : run_as<false>(); }

 private:
  using Element = typename Config::Element;
  using Job = typename Config::Job;
  static constexpr int kRows = Config::kQueryTile;
  using Scores = cuda::Transposed<cuda::Accumulator<1, kRows>>;
  using Terms = cuda::TermsOf<Scores>;
  static constexpr bool kHoldsInRegisters = Config::kValuesInRegisters;  // And K likewise.

  // With these, dS comes out as the factor on dP - delta.
  struct ShiftsAlone : Terms {
    [[nodiscard]] TW_DEVICE static float delta(int) { return 0; }
  };

  template <bool kFirst, class First, class Second>
  TW_DEVICE static const auto& pick(const First& first, const Second& second) {
    if constexpr (kFirst) {
      return first;
    } else {
      return second;
    }
  }

  template <bool kTakesDv>
  TW_DEVICE void run_as() {
    shared_.jobs.follow([&](const Job& job) TW_LAMBDA {
      cuda::Accumulator<1, kTakesDv ? Config::kValueSize : Config::kHeadSize> gradient{};
      if (const int tiles = cuda::uniform(job.walk.count()); tiles > 0)
        main_loop<kTakesDv>(gradient, job, tiles);
      if (!kTakesDv || Config::kMayDrop)
        gradient.scale(kTakesDv ? problem_.dropout_gain : problem_.typed_scale);
      const Interval columns{0, kTakesDv ? problem_.value_size : problem_.head_size};
      cuda::store_rows<Element>(gradient, problem_.d.type,
                                {kTakesDv ? problem_.d.v : problem_.d.k, job.batch, job.result_head,
                                 job.sequence.key_rows, columns},
                                job.first_key + warp_row() + cuda::lane_row());
    });
  }

  template <bool kTakesDv, class Gradient>
  TW_DEVICE void main_loop(Gradient& gradient, const Job& job, int tiles) {
    RowCursor<Config> rows(shared_, job, 0);
    const PipelineState<2> held{kTakesDv ? 1 : 0, key_phase_};  // K, or V.
    auto& first = kTakesDv ? shared_.row_pipeline : shared_.d_out_pipeline;
    auto& second = kTakesDv ? shared_.d_out_pipeline : shared_.row_pipeline;
    shared_.key_pipeline.wait(held);
    [[maybe_unused]] ptx::Matrices own[(kTakesDv ? Config::kHeadSize : Config::kValueSize) / 16];
    if constexpr (kHoldsInRegisters) {
      take_operand(own, pick<kTakesDv>(shared_.keys[held.stage], shared_.values(held.stage)));
      shared_.key_pipeline.release(held);
    }
    for (; tiles > 0; --tiles, rows.advance()) {
      const auto& [q, d_out] = shared_.rows[slot_.stage];
      Scores scores;
      first.wait(slot_);
      if constexpr (kTakesDv) rows.rows_have_landed(slot_.stage);
      if constexpr (kHoldsInRegisters) {
        issue_nt(scores.tile, own, pick<kTakesDv>(q, d_out));
      } else {
        issue_nt(scores.tile, pick<kTakesDv>(shared_.keys[held.stage], shared_.values(held.stage)),
                 0, pick<kTakesDv>(q, d_out));
      }
      second.wait(slot_);
      ptx::wgmma_wait<0>();
      ptx::pin(scores.tile.blocks[0]);
      if (!kHoldsInRegisters && tiles == 1) shared_.key_pipeline.release(held);

      const Terms terms{shared_.terms[slot_.stage].from(cuda::lane_column())};
      if constexpr (kTakesDv) {
        produce_p(scores, terms, job, rows);
      } else {
        consume_p(scores, terms);
      }
      first.release(slot_);

      ptx::Matrices rounded[kRows / 16];
      round_into<Element>(rounded, scores.tile);
      gemm_nn(gradient, rounded, pick<kTakesDv>(d_out, q));
      second.release(slot_);
      slot_.advance();
      exchange_.advance();
    }
    key_phase_ ^= 1;
  }

  // Where this thread and its counterpart in the other consumer keep their i-th four elements of P.
  // stmatrix and ldmatrix move any 32-bit words unchanged, so they serve for fp32 too.
  [[nodiscard]] TW_DEVICE std::uint32_t exchange_address(int i) const {
    return ptx::shared_address(&shared_.scores[exchange_.stage]) +
           (i * kGroupThreads + threadIdx.x % kGroupThreads) * sizeof(uint4);
  }

  [[nodiscard]] TW_DEVICE bool drops() const {
    return ModifierSet{Config::kModifiers}.drops(problem_.scales.modifiers);
  }

  TW_DEVICE void produce_p(Scores& scores, const Terms& terms, const Job& job,
                           const RowCursor<Config>& rows) {
    const HeadTile tile = rows.tile();
    const TileCoord at{job.batch, tile.head, tile.first_row + cuda::lane_column(),
                       job.first_key + warp_row() + cuda::lane_row()};
    const auto mask = [&]() TW_LAMBDA {
      rows.mask(scores, problem_, [&]() TW_LAMBDA { return at; });
    };
    Scores factors;
    for_each_element(factors, [](float& factor, int, int) TW_LAMBDA { factor = 1; });
    differentiate_scores<Element, Config::kModifiers.without(kDropoutModifier)>(
        scores, factors, ShiftsAlone{terms}, problem_, job.sequence.q_offset, at, mask,
        []() TW_LAMBDA {}, rows.skipped_modifiers(problem_));
    if (TW_RARELY(drops())) {
      for_each_element(scores, [&](float& weight, int r, int c) TW_LAMBDA {
        const bool kept = is_kept(terms.dropout_state(r), at.key + Scores::column_offset(c),
                                  problem_.dropout.threshold);
        weight = kept ? weight : 0;
        factors(r, c) = kept ? factors(r, c) : -factors(r, c);
      });
    }
    ptx::MBarrier& full = shared_.score_pipeline.acquire(exchange_);
    TW_UNROLL
    for (int i = 0; i < kRows / 8; ++i) {
      const float* four = &factors.tile.blocks[0][4 * i];
      ptx::store_matrices(exchange_address(i),
                          bit_cast<ptx::Matrices>(float4{four[0], four[1], four[2], four[3]}));
    }
    full.arrive();
  }

  TW_DEVICE void consume_p(Scores& gradients, const Terms& terms) {
    Scores factors;
    const auto take_factors = [&]() TW_LAMBDA {
      shared_.score_pipeline.wait(exchange_);
      TW_UNROLL
      for (int i = 0; i < kRows / 8; ++i) {
        const ptx::Matrices four = ptx::load_matrices(exchange_address(i));
        TW_UNROLL
        for (int j = 0; j < 4; ++j)
          factors.tile.blocks[0][4 * i + j] = __uint_as_float(four.pairs[j]);
      }
    };
    if (TW_RARELY(drops())) {
      take_factors();
      for_each_element(gradients, [&](float& gradient, int r, int c) TW_LAMBDA {
        const float kept = factors(r, c) > 0 ? gradient * problem_.dropout_gain : 0;
        gradient = ptx::Math::abs(factors(r, c)) * (kept - terms.delta(r));
      });
    } else {
      for_each_element(gradients,
                       [&](float& gradient, int r, int) TW_LAMBDA { gradient -= terms.delta(r); });
      take_factors();
      for_each_element(gradients,
                       [&](float& gradient, int r, int c) TW_LAMBDA { gradient *= factors(r, c); });
    }
    __syncwarp();
    shared_.score_pipeline.release(exchange_);
  }

  const TypedProblem<float>& problem_;
  BackwardShared<Config>& shared_;
  const int group_;

  std::uint32_t key_phase_ = 0;
  PipelineState<Config::kStages> slot_;
  PipelineState<2> exchange_;
};

}  // namespace tw::sm90
