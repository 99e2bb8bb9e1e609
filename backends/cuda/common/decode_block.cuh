// All that the decode kernels share. Each adds the loop that fills its stages.
//
// A block has up to 64 rows and one piece of the keys. Its four warps take 16 rows each; with fewer
// rows they share them, and take different slices of each stage. So K and V are read once for up to
// 64 rows, and with four rows no warp is idle. The sharers meet only at the end.
#pragma once

#include "cuda/common/cache_source.cuh"
#include "cuda/common/decode_jobs.cuh"
#include "cuda/common/float8_product.cuh"
#include "cuda/common/spread_row.cuh"
#include "cuda/common/writer.cuh"

namespace tw::cuda {

// Chip gives Mma; kConvertsFloat8; and kOverlapsGrids, whether a kernel can start under another.
template <class ElementType, class ChipType, const DecodeTiles& kTiles>
struct DecodeConfig {
  using Element = ElementType;
  using Chip = ChipType;
  using Stored = std::conditional_t<kTiles.fp8_cache, Float8, Element>;
  using Shared = DecodeShared<kTiles>;
  static constexpr bool kFloat8 = kTiles.fp8_cache;
  static constexpr int kHeadSize = kTiles.head_size;
  static constexpr int kSlices = kTiles.slices;
  static constexpr int kSliceKeys = kTiles.slice_keys;
  static constexpr int kKeyTile = kSlices * kSliceKeys;
  static constexpr int kStages = kTiles.stages;
  static constexpr int kBlocksPerProcessor = kTiles.blocks_per_processor;
};

template <class Config>
class DecodeBlock {
 public:
  using Shared = typename Config::Shared;

  TW_DEVICE DecodeBlock(const DecodeArguments& arguments, const DecodeJob& job, Shared& shared)
      : problem_(arguments.problem),
        grid_(arguments.grid),
        page_size_(arguments.page_size),
        shared_(shared),
        job_(job),
        sequence_(Sequence::of(problem_, job_.batch)),
        rows_(job_.rows_of(sequence_.queries)),
        is_cut_(grid_.pieces.piece(sequence_.keys, 0).end < sequence_.keys.end),
        keys_(grid_.tokens != 0
                  ? grid_.pieces.piece(sequence_.keys, job_.piece)
                  : sequence_.keys_seen_by_any(Interval{0, kDecodeRows} + job_.first_row)),
        sharers_(smaller(Config::kSlices, kDecodeWarps >> ((rows_ > 16) + (rows_ > 32)))) {}

  [[nodiscard]] TW_DEVICE bool has_work() const {
    return (job_.piece == 0 || !keys_.empty()) && sequence_.queries <= most_tokens();
  }

  [[nodiscard]] TW_DEVICE int key_tiles() const {
    return rows_ == 0 ? 0 : ceil_div(keys_.size(), Config::kKeyTile);
  }

  [[nodiscard]] TW_DEVICE CacheSource<Config> source() const {
    return {problem_, page_size_, job_.batch, job_.kv_head, sequence_.key_rows.begin, keys_};
  }

  // Straight from global memory, since each is read once. Rows past the last repeat it.
  TW_DEVICE void load_queries() {
    TW_UNROLL
    for (int r = 0; r < 2; ++r) {
      held_[r] = job_.row(smaller(first_row() + lane_row() + 8 * r, rows_ - 1));
      const auto* q = problem_.q.at<const Element>(job_.batch, held_[r].head,
                                                   sequence_.query_rows.begin + held_[r].token);
      TW_UNROLL
      for (int step = 0; step < kHeadSteps; ++step)
        query_[r][step] = load_query_columns(q, 16 * step);
      if constexpr (Config::kFloat8)
        score_scales_[r] = scale_of(problem_.k_scale, job_.batch, job_.kv_head);
    }
  }

  // For an fp8 cache. A step of its own, because it waits for them.
  TW_DEVICE void adapt_queries() {
    for_each_held_row([&](int r) TW_LAMBDA {
      score_scales_[r] *= Products::template adapt_row<Element>(query_[r]);
    });
  }

  TW_DEVICE void absorb(const typename Shared::Stage& stage, int tile) {
    if (first_row() >= rows_) return;
#pragma unroll 1
    for (int slice = sharer(); slice < Config::kSlices; slice += sharers_) {
      const int first_key = keys_.begin + tile * Config::kKeyTile + slice * Config::kSliceKeys;
      if (first_key >= keys_.end) return;
      Scores scores{};
      Products::with_rows(
          scores, [&](int step) TW_LAMBDA { return query_operand(step); }, stage.k[slice]);
      for_each_held_row([&](int r) TW_LAMBDA { weigh(scores, r, first_key); });
      Products::with_columns(
          output_, [&](int step) TW_LAMBDA { return Left::template round<Factor>(scores, step); },
          stage.v[slice]);
    }
  }

  // Once no warp still reads a stage. The warps put down the upper rows of their accumulators, and
  // then the lower; and each takes whole rows from there. A short kernel runs most of its code only
  // once, from a cold cache, so this is a small loop and not a long line.
  TW_DEVICE void finish() {
    const int owned = job_.rows_of(smaller(sequence_.query_rows.size(), most_tokens()));
    const int rows = job_.piece == 0 ? owned : rows_;
#pragma unroll 1
    for (int r = 0; r < 2 && 8 * r < rows; ++r) {
      if (r == 0) {
        put_down(0);
      } else {
        put_down(1);
      }
      __syncthreads();  // The rows are whole.
#pragma unroll 1
      for (int i = warp_; i / 8 * 16 + 8 * r + i % 8 < rows; i += kDecodeWarps)
        write_row(i / 8 * 16 + 8 * r + i % 8);
      __syncthreads();  // No warp still reads them.
    }
  }

 private:
  using Element = typename Config::Element;
  using Chip = typename Config::Chip;
  using Factor = std::conditional_t<Config::kFloat8, Half, Element>;
  using Products =
      std::conditional_t<Config::kFloat8, Float8Product<typename Chip::Mma, Chip::kConvertsFloat8>,
                         Product<Element, typename Chip::Mma>>;
  using Scores = Accumulator<1, Config::kSliceKeys>;
  using Output = Accumulator<1, Config::kHeadSize>;
  using Left = Operand<1>;
  using Handover = typename Shared::Handover;
  static constexpr int kHeadSteps = Config::kHeadSize / 16;

  // A lane's two rows differ in head or token, so core sees each as a fragment of its own.
  struct Row : Scores {
    static constexpr int kRows = 1;
  };

  [[nodiscard]] TW_DEVICE int most_tokens() const {
    return grid_.tokens == 0 ? problem_.queries : grid_.tokens;
  }
  [[nodiscard]] TW_DEVICE int sharer() const { return warp_ & (sharers_ - 1); }
  [[nodiscard]] TW_DEVICE int row_block() const { return warp_ >> (sharers_ / 2); }
  [[nodiscard]] TW_DEVICE int first_row() const { return 16 * row_block(); }

  template <class Visit>
  TW_DEVICE void for_each_held_row(Visit visit) {
    visit(0);
    if (first_row() + 8 < rows_) visit(1);
  }

  // A lane's four of the 16 columns from `first` on, as the products want them.
  TW_DEVICE uint2 load_query_columns(const Element* q, int first) const {
    if constexpr (Config::kFloat8) {
      const int column = first + 2 * lane_column();
      return column < problem_.head_size ? *reinterpret_cast<const uint2*>(q + column) : uint2{};
    } else {
      const auto pair = [&](int column) TW_LAMBDA {
        return column < problem_.head_size
                   ? *reinterpret_cast<const std::uint32_t*>(q + column + lane_column())
                   : 0;
      };
      return {pair(first), pair(first + 8)};
    }
  }

  [[nodiscard]] TW_DEVICE Left query_operand(int step) const {
    return {{{query_[0][step].x, query_[1][step].x, query_[0][step].y, query_[1][step].y}}};
  }

  // Row r of the scores becomes weights, and that of the output is rescaled if need be.
  TW_DEVICE void weigh(Scores& scores, int r, int first_key) {
    Row row;
    for_each_element(row, [&](float& x, int, int c) TW_LAMBDA {
      x = Config::kFloat8 ? scores(r, c) * score_scales_[r] : scores(r, c);
    });
    PerRow<Row> rescale;
    const auto [token, head] = held_[r];
    const bool moved =
        states_[r].weigh(row, problem_, sequence_, Interval{0, Config::kSliceKeys} + first_key,
                         sequence_.keys_seen_by(token),
                         {job_.batch, head, token, first_key + lane_column()}, rescale);
    for_each_element(row, [&](float x, int, int c) TW_LAMBDA {
      scores(r, c) = Config::kFloat8 ? x * kFloat8WeightGain : x;
    });
    if (TW_RARELY(moved)) scale_output(r, rescale[0]);
  }

  TW_DEVICE void scale_output(int r, float factor) {
    TW_UNROLL
    for (int c = 0; c < Output::columns(); ++c) output_(r, c) *= factor;
  }

  TW_DEVICE void put_down(int r) {
    const int row = 8 * warp_ + lane_row();
    const Share<float> share = states_[r].share(0);
    if (lane_column() == 0) shared_.handover.shares[row] = share;
    const std::uint32_t first = ptx::shared_address(&shared_.handover) +
                                Handover::offset(row, Handover::kRun * (lane_index() % 4));
    TW_UNROLL
    for (int c = 0; c < Output::columns(); c += Handover::kRun) {
      const auto bits = [&](int i) TW_LAMBDA { return __float_as_uint(output_(r, c + i)); };
      if constexpr (Config::kFloat8) {
        ptx::store_shared(first + Handover::offset(0, 4 * c),
                          uint4{bits(0), bits(2), bits(1), bits(3)});
      } else {
        ptx::store_shared(first + Handover::offset(0, 4 * c), uint2{bits(0), bits(1)});
      }
    }
  }

  // Gathers what the sharers put down of one of the tile's rows. Those not in use have none.
  TW_DEVICE void write_row(int index) const {
    const int first = index / 16 * sharers_ * 8 + index % 8;
    float value_scale = 1;
    if constexpr (Config::kFloat8) {
      value_scale = scale_of(problem_.v_scale, job_.batch, job_.kv_head) *
                    (Products::kUnit / kFloat8WeightGain);
    }
    SpreadRow<Config::kHeadSize> sum{};
    const Share<float> share = gather_shares<ptx::Math>(
        index < rows_ ? sharers_ : 0, problem_.scales.softmax,
        [&](int sharer) TW_LAMBDA { return shared_.handover.shares[first + 8 * sharer]; },
        [&](int sharer, float weight) TW_LAMBDA {
          SpreadRow<Config::kHeadSize> part{};
          part.for_each_run(Config::kHeadSize, [&](float4& four, int column) TW_LAMBDA {
            four = bit_cast<float4>(ptx::load_shared(ptx::shared_address(&shared_.handover) +
                                                     Handover::offset(first + 8 * sharer, column)));
          });
          sum.add(weight * value_scale, part);
        });
    const FoldedRow row = job_.row(index);
    if (!is_cut_ || index >= rows_)
      return sum.template finish<Element>(share, problem_, sequence_, job_.batch, row);
    if (lane_index() == 0) grid_.partials.share(job_.batch, row, job_.piece) = share;
    sum.for_each_run(problem_.value_size, [&](float4 four, int column) TW_LAMBDA {
      *reinterpret_cast<float4*>(grid_.partials.output(job_.batch, row, job_.piece) + column) =
          four;
    });
  }

  const TypedProblem<float>& problem_;
  const DecodeGrid& grid_;
  const Divisor& page_size_;
  Shared& shared_;
  const int warp_ = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const DecodeJob& job_;
  const Sequence sequence_;
  const int rows_;  // Of the tile, that are in use.
  const bool is_cut_;
  const Interval keys_;
  const int sharers_;  // 1, 2 or 4 warps have the same rows.

  FoldedRow held_[2]{};
  float score_scales_[2]{};
  RowState<Element, Row, true> states_[2];
  uint2 query_[2][kHeadSteps];
  Output output_{};
};

// A kernel's body, but for visit_keys(block, shared, tiles), which must end with a barrier.
template <class Config, class VisitKeys>
TW_DEVICE void decode_block(const DecodeArguments& arguments, VisitKeys visit_keys) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  DecodeJobs<Config::kFloat8> jobs(arguments);
  for (bool more = jobs.start(); more; more = jobs.next()) {
    DecodeBlock<Config> block(arguments, jobs.job(), shared);
    if (!block.has_work()) continue;
    if (const int tiles = block.key_tiles(); tiles > 0) visit_keys(block, shared, tiles);
    block.finish();
  }
  constexpr int kClearingBlocks = 128;
  if (arguments.problem.packed_queries.starts && blockIdx.x < kClearingBlocks)
    UnownedRows<true>::clear_outputs(arguments.problem, warps_of_first_blocks(kClearingBlocks));
}

}  // namespace tw::cuda
