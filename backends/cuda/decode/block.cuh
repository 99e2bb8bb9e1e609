// The steps of Flash-Decoding with GQA packing, which all NVIDIA decode kernels share. Each of
// those adds the main loop that fills its stages.
//
// A block has up to 64 GQA-packed rows and one KV split. Its four warps take 16 rows each. With
// fewer rows, two or four warps take the same ones and different slices of each stage, and combine
// their partial states in the epilogue. So K and V are read once for up to 64 rows, and even with
// four rows no warp is idle.
#pragma once

#include "cuda/decode/cache_source.cuh"
#include "cuda/decode/fp8_gemm.cuh"
#include "cuda/decode/jobs.cuh"
#include "cuda/decode/output_row.cuh"
#include "cuda/tile/prefetch.cuh"
#include "cuda/tile/writer.cuh"

namespace tw::cuda {

// Chip gives Mma; kConvertsFloat8; and kOverlapsGrids, whether a kernel can start under another.
template <class ElementType, class ChipType, const DecodePolicy& kPolicy>
struct DecodeConfig {
  using Element = ElementType;
  using Chip = ChipType;
  using Stored = std::conditional_t<kPolicy.fp8_cache, Float8, Element>;
  using Shared = DecodeShared<Stored, kPolicy>;
  static constexpr bool kFloat8 = kPolicy.fp8_cache;
  static constexpr int kHeadSize = kPolicy.head_size;
  static constexpr int kValueSize = kPolicy.value_size;
  static constexpr int kSlices = kPolicy.slices;
  static constexpr int kSliceKeys = kPolicy.slice_keys;
  static constexpr int kKeyTile = kSlices * kSliceKeys;
  static constexpr int kStages = kPolicy.stages;
  static constexpr int kBlocksPerSm = kPolicy.blocks_per_sm;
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
        sequence_(Config::kFloat8 ? arguments.scheduler.sequence(problem_, job_.batch)
                                  : Sequence::of(problem_, job_.batch)),
        rows_(job_.rows_of(sequence_.queries)),
        is_split_(grid_.splits.keys_of(sequence_.keys, 0).end < sequence_.keys.end),
        keys_(grid_.tokens != 0
                  ? grid_.splits.keys_of(sequence_.keys, job_.split)
                  : sequence_.keys_seen_by_any(Interval{0, kDecodeRows} + job_.first_row)),
        warps_per_row_(smaller(Config::kSlices, kDecodeWarps >> ((rows_ > 16) + (rows_ > 32)))) {}

  [[nodiscard]] TW_DEVICE bool has_work() const {
    return (job_.split == 0 || !keys_.empty()) && sequence_.queries <= most_tokens();
  }

  [[nodiscard]] TW_DEVICE int key_tiles() const {
    return rows_ == 0 ? 0 : TileWalk<Config::kKeyTile>::over(keys_).remaining();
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
      if (TW_RARELY(problem_.tree_mask)) prefetch_tree(problem_, job_.batch, held_[r].token);
    }
  }

  // For an fp8 cache. This waits for the queries, so the first loads of keys go before it.
  TW_DEVICE void adapt_queries() {
    for_each_held_row(
        [&](int r) TW_LAMBDA { score_scales_[r] *= Gemm::template adapt_row<Element>(query_[r]); });
  }

  TW_DEVICE void attend(const typename Shared::Buffers& stage, int tile) {
    if (first_row() >= rows_) return;
#pragma unroll 1
    for (int slice = slice_warp(); slice < Config::kSlices; slice += warps_per_row_) {
      const int first_key = keys_.begin + tile * Config::kKeyTile + slice * Config::kSliceKeys;
      if (first_key >= keys_.end) return;
      Scores scores{};
      Gemm::nt(scores, [&](int step) TW_LAMBDA { return query_operand(step); }, stage.k[slice]);
      for_each_held_row([&](int r) TW_LAMBDA { softmax_step(scores, r, first_key); });
      Gemm::nn(
          output_,
          [&](int step) TW_LAMBDA { return AOperand::template round<Factor>(scores, step); },
          stage.v[slice]);
    }
  }

  // The epilogue, once no warp still reads a stage. The warps store the upper eight rows of their
  // accumulators, and then the lower; each then combines and writes whole rows. A short kernel runs
  // most of its code once, from a cold instruction cache, so these loops are not unrolled.
  TW_DEVICE void finish() {
    const int owned = job_.rows_of(smaller(sequence_.query_rows.size(), most_tokens()));
    const int rows = job_.split == 0 ? owned : rows_;
#pragma unroll 1
    for (int r = 0; r < 2 && 8 * r < rows; ++r) {
      if (r == 0) {
        store_partial(0);
      } else {
        store_partial(1);
      }
      __syncthreads();  // Every warp has stored its rows.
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
  using Gemm =
      std::conditional_t<Config::kFloat8, Float8Gemm<typename Chip::Mma, Chip::kConvertsFloat8>,
                         cuda::Gemm<typename Chip::Mma>>;
  using Scores = Accumulator<1, Config::kSliceKeys>;
  using Output = Accumulator<1, Config::kValueSize>;
  using AOperand = Operand<1>;
  using Exchange = typename Shared::Exchange;
  static constexpr int kHeadSteps = Config::kHeadSize / 16;

  // A lane's two rows differ in head or token, so core sees each as a fragment of its own.
  struct Row : Scores {
    static constexpr int kRows = 1;
  };

  [[nodiscard]] TW_DEVICE int most_tokens() const {
    return grid_.tokens == 0 ? problem_.queries : grid_.tokens;
  }
  [[nodiscard]] TW_DEVICE int slice_warp() const { return warp_ & (warps_per_row_ - 1); }
  [[nodiscard]] TW_DEVICE int row_block() const { return warp_ >> (warps_per_row_ / 2); }
  [[nodiscard]] TW_DEVICE int first_row() const { return 16 * row_block(); }

  template <class Visit>
  TW_DEVICE void for_each_held_row(Visit visit) {
    visit(0);
    if (first_row() + 8 < rows_) visit(1);
  }

  // A lane's four of the 16 columns from `first` on, as the A operand wants them.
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

  [[nodiscard]] TW_DEVICE AOperand query_operand(int step) const {
    return {{{query_[0][step].x, query_[1][step].x, query_[0][step].y, query_[1][step].y}}};
  }

  // Row r of S becomes P, and that of O is rescaled if its max has risen.
  TW_DEVICE void softmax_step(Scores& scores, int r, int first_key) {
    Row row;
    for_each_element(row, [&](float& x, int, int c) TW_LAMBDA {
      x = Config::kFloat8 ? scores(r, c) * score_scales_[r] : scores(r, c);
    });
    typename RowState<Element, Row, true>::Update update;
    const auto [token, head] = held_[r];
    const Tile tile =
        Tile::of(Interval{0, Config::kSliceKeys} + first_key, sequence_.keys_seen_by(token));
    states_[r].softmax_step(row, problem_, sequence_, tile,
                            {job_.batch, head, token, first_key + lane_column()}, update);
    for_each_element(row, [&](float x, int, int c) TW_LAMBDA {
      scores(r, c) = Config::kFloat8 ? x * kFloat8WeightGain : x;
    });
    if (TW_RARELY(update.rescales)) scale_output(r, update.rescale[0]);
  }

  TW_DEVICE void scale_output(int r, float factor) {
    TW_UNROLL
    for (int c = 0; c < Output::columns(); ++c) output_(r, c) *= factor;
  }

  TW_DEVICE void store_partial(int r) {
    const int row = 8 * warp_ + lane_row();
    const PartialState<float> state = states_[r].partial_state(0);
    if (lane_column() == 0) shared_.exchange.states[row] = state;
    const std::uint32_t first = ptx::shared_address(&shared_.exchange) +
                                Exchange::offset(row, Exchange::kRun * (lane_index() % 4));
    TW_UNROLL
    for (int c = 0; c < Output::columns(); c += Exchange::kRun) {
      const auto bits = [&](int i) TW_LAMBDA { return __float_as_uint(output_(r, c + i)); };
      if constexpr (Config::kFloat8) {
        ptx::store_shared(first + Exchange::offset(0, 4 * c),
                          uint4{bits(0), bits(2), bits(1), bits(3)});
      } else {
        ptx::store_shared(first + Exchange::offset(0, 4 * c), uint2{bits(0), bits(1)});
      }
    }
  }

  // Combines the warps' partial results for one of the tile's rows. A row not in use has none.
  TW_DEVICE void write_row(int index) const {
    const int first = index / 16 * warps_per_row_ * 8 + index % 8;
    float value_scale = 1;
    if constexpr (Config::kFloat8) {
      value_scale =
          scale_of(problem_.v_scale, job_.batch, job_.kv_head) * (Gemm::kUnit / kFloat8WeightGain);
    }
    OutputRow<Config::kValueSize> sum{};
    const PartialState<float> state = combine_states<ptx::Math>(
        index < rows_ ? warps_per_row_ : 0, problem_.scales.softmax,
        [&](int slice_warp) TW_LAMBDA { return shared_.exchange.states[first + 8 * slice_warp]; },
        [&](int slice_warp, float weight) TW_LAMBDA {
          OutputRow<Config::kValueSize> part{};
          part.for_each_run(Config::kValueSize, [&](float4& four, int column) TW_LAMBDA {
            four = bit_cast<float4>(
                ptx::load_shared(ptx::shared_address(&shared_.exchange) +
                                 Exchange::offset(first + 8 * slice_warp, column)));
          });
          sum.add(weight * value_scale, part);
        });
    const GqaRow row = job_.row(index);
    if (!is_split_ || index >= rows_)
      return sum.template finish<Element>(state, problem_, sequence_, job_.batch, row);
    const SplitKvRow<float> partials = grid_.partials.of(job_.batch, row);
    if (lane_index() == 0) partials.state(job_.split) = state;
    sum.for_each_run(problem_.value_size, [&](float4 four, int column) TW_LAMBDA {
      *reinterpret_cast<float4*>(partials.output(job_.split) + column) = four;
    });
  }

  const TypedProblem<float>& problem_;
  const DecodeGrid& grid_;
  const Divisor& page_size_;
  Shared& shared_;
  const int warp_ = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  const DecodeJob& job_;
  const Sequence sequence_;
  const int rows_;  // How many of the tile's rows are in use.
  const bool is_split_;
  const Interval keys_;
  const int warps_per_row_;  // 1, 2 or 4 warps have the same rows.

  GqaRow held_[2]{};
  float score_scales_[2]{};
  RowState<Element, Row, true> states_[2];
  uint2 query_[2][kHeadSteps];
  Output output_{};
};

// A kernel's body. Its main loop is visit_keys(block, shared, tiles), which ends with a barrier.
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
