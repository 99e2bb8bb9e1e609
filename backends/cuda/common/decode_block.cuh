// All that the decode kernels share. Each adds the loop that fills its stages.
//
// A block has up to 64 rows and one piece of the keys. Its four warps take 16 rows each; with fewer
// rows they share them, and take different slices of each stage. So K and V are read once for up to
// 64 rows, and with four rows no warp is idle. The sharers meet only at the end.
#pragma once

#include "cuda/common/cache_source.cuh"
#include "cuda/common/decode_grid.hpp"
#include "cuda/common/float8_product.cuh"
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

struct DecodeArguments {
  TypedProblem<float> problem;
  DecodeGrid grid;
  // Used if the grid is empty. No other kernel reads an fp8 cache, so this one also takes its long
  // sequences: a head at a time, and uncut.
  Schedule<unsigned> schedule;
};

// Writes four columns of a row of `out`, or zeros if the factor is 0.
template <class Element>
TW_DEVICE void store_scaled(const Problem& problem, const Sequence& sequence, int batch,
                            FoldedRow row, int column, float4 x, float factor) {
  x = factor == 0 ? float4{} : float4{x.x * factor, x.y * factor, x.z * factor, x.w * factor};
  const int token = sequence.query_rows.begin + row.token;
  if (problem.out_type == DType::kFloat32) {
    *reinterpret_cast<float4*>(problem.out.at<float>(batch, row.head, token) + column) = x;
  } else {
    *reinterpret_cast<uint2*>(problem.out.at<Element>(batch, row.head, token) + column) = {
        ptx::pack<Element>(x.x, x.y), ptx::pack<Element>(x.z, x.w)};
  }
}

template <class Config>
class DecodeBlock {
 public:
  using Shared = typename Config::Shared;

  TW_DEVICE DecodeBlock(const DecodeArguments& arguments, Shared& shared)
      : problem_(arguments.problem),
        grid_(arguments.grid),
        shared_(shared),
        job_(job_of(arguments)),
        sequence_(Sequence::of(problem_, job_.batch)),
        rows_(job_.rows_of(sequence_.queries)),
        pieces_(grid_.pieces.count(sequence_.keys)),
        keys_(pieces_ > 1 ? grid_.pieces.piece(sequence_.keys, job_.piece) : keys_seen_by_tile()),
        sharers_(smaller(Config::kSlices, kDecodeWarps / ceil_div(larger(rows_, 1), 16))),
        held_{row_or_last(first_row() + lane_row()), row_or_last(first_row() + lane_row() + 8)} {
    constexpr int kClearingBlocks = 128;
    if (!problem_.packed_queries.starts || blockIdx.x >= kClearingBlocks) return;
    UnownedRows<true>::clear_outputs(problem_, warps_of_first_blocks(kClearingBlocks));
  }

  [[nodiscard]] TW_DEVICE bool has_work() const {
    return job_.piece < pieces_ && sequence_.queries <= most_tokens();
  }

  [[nodiscard]] TW_DEVICE int key_tiles() const {
    return rows_ == 0 ? 0 : ceil_div(keys_.size(), Config::kKeyTile);
  }

  [[nodiscard]] TW_DEVICE CacheSource<Config> source() const {
    return {problem_, job_.batch, kv_head(), sequence_.key_rows.begin, keys_};
  }

  // Straight from global memory, since each is read once.
  TW_DEVICE void load_queries() {
    TW_UNROLL
    for (int r = 0; r < 2; ++r) {
      const auto* q = problem_.q.at<const Element>(job_.batch, held_[r].head,
                                                   sequence_.query_rows.begin + held_[r].token);
      TW_UNROLL
      for (int step = 0; step < kHeadSteps; ++step) {
        const uint2 words = load_query_columns(q, 16 * step);
        query_[step].blocks[0].pairs[r] = words.x;
        query_[step].blocks[0].pairs[r + 2] = words.y;
      }
    }
    if constexpr (Config::kFloat8) key_scale_ = scale_of(problem_.k_scale, job_.batch, kv_head());
  }

  TW_DEVICE void absorb(const typename Shared::Stage& stage, int tile) {
    if (first_row() >= rows_) return;
#pragma unroll 1
    for (int slice = sharer(); slice < Config::kSlices; slice += sharers_) {
      const int first_key = keys_.begin + tile * Config::kKeyTile + slice * Config::kSliceKeys;
      if (first_key >= keys_.end) return;
      Scores scores{};
      Products::with_rows(scores, [&](int step) TW_LAMBDA { return query_[step]; }, stage.k[slice]);
      for_each_held_row([&](int r) TW_LAMBDA { weigh(scores, r, first_key); });
      Products::with_columns(
          output_, [&](int step) TW_LAMBDA { return Left::template round<Element>(scores, step); },
          stage.v[slice]);
    }
  }

  // Once no warp still reads a stage.
  TW_DEVICE void finish() {
    Share<float> shares[2] = {states_[0].share(0), states_[1].share(0)};
    if (sharer() != 0) hand_over(shares);
    __syncthreads();  // The handovers are whole.
    if (sharer() == 0 && first_row() < rows_) {
      for_each_held_row([&](int r) TW_LAMBDA { write_row(r, gather(r, shares[r])); });
    }
    if (job_.piece == 0) write_unused_rows();
  }

 private:
  using Element = typename Config::Element;
  using Chip = typename Config::Chip;
  using Products =
      std::conditional_t<Config::kFloat8,
                         Float8Product<Element, typename Chip::Mma, Chip::kConvertsFloat8>,
                         Product<Element, typename Chip::Mma>>;
  using Scores = Accumulator<1, Config::kSliceKeys>;
  using Output = Accumulator<1, Config::kHeadSize>;
  using Left = Operand<1>;
  static constexpr int kHeadSteps = Config::kHeadSize / 16;

  // A lane's two rows differ in head or token, so core sees each as a fragment of its own.
  struct Row : Scores {
    static constexpr int kRows = 1;
  };

  TW_DEVICE static DecodeJob job_of(const DecodeArguments& arguments) {
    if (Config::kFloat8 && arguments.grid.tokens == 0) {
      const QueryTile tile = arguments.schedule[blockIdx.x];
      return {tile.batch, tile.head, 1, tile.first_row, 0};
    }
    return arguments.grid.job(arguments.problem, blockIdx.x);
  }

  [[nodiscard]] TW_DEVICE int most_tokens() const {
    return grid_.tokens == 0 ? problem_.queries : grid_.tokens;
  }
  [[nodiscard]] TW_DEVICE Interval keys_seen_by_tile() const {
    return sequence_.keys_seen_by_any({job_.row(0).token, job_.row(kDecodeRows - 1).token + 1});
  }
  [[nodiscard]] TW_DEVICE int kv_head() const { return problem_.kv_head_of(job_.first_head); }
  TW_DEVICE static int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  [[nodiscard]] TW_DEVICE int sharer() const { return warp() & (sharers_ - 1); }
  [[nodiscard]] TW_DEVICE int row_block() const { return warp() >> (sharers_ / 2); }
  [[nodiscard]] TW_DEVICE int first_row() const { return 16 * row_block(); }

  [[nodiscard]] TW_DEVICE FoldedRow row_or_last(int index) const {
    return job_.row(smaller(index, rows_ - 1));
  }

  template <class Visit>
  TW_DEVICE void for_each_held_row(Visit visit) {
    visit(0);
    if (first_row() + 8 < rows_) visit(1);
  }

  // A lane's four of the 16 columns from `first` on, in the order that the products want.
  TW_DEVICE uint2 load_query_columns(const Element* q, int first) const {
    if constexpr (Config::kFloat8) {
      const int column = first + 2 * lane_column();
      const uint2 four =
          column < problem_.head_size ? *reinterpret_cast<const uint2*>(q + column) : uint2{};
      return {ptx::permute_bytes(four.x, four.y, 0x5410),
              ptx::permute_bytes(four.x, four.y, 0x7632)};
    } else {
      const auto pair = [&](int column) TW_LAMBDA {
        return column < problem_.head_size
                   ? *reinterpret_cast<const std::uint32_t*>(q + column + lane_column())
                   : 0;
      };
      return {pair(first), pair(first + 8)};
    }
  }

  // Row r of the scores becomes weights, and that of the output is rescaled if need be.
  TW_DEVICE void weigh(Scores& scores, int r, int first_key) {
    Row row;
    for_each_element(row, [&](float& x, int, int c) TW_LAMBDA {
      x = Config::kFloat8 ? scores(r, c) * key_scale_ : scores(r, c);
    });
    PerRow<Row> rescale;
    const auto [token, head] = held_[r];
    const bool moved =
        states_[r].weigh(row, problem_, sequence_, Interval{0, Config::kSliceKeys} + first_key,
                         sequence_.keys_seen_by(token),
                         {job_.batch, head, token, first_key + lane_column()}, rescale);
    for_each_element(row, [&](float x, int, int c) TW_LAMBDA { scores(r, c) = x; });
    if (TW_RARELY(moved)) scale_output(r, rescale[0]);
  }

  TW_DEVICE void scale_output(int r, float factor) {
    TW_UNROLL
    for (int c = 0; c < Output::columns(); ++c) output_(r, c) *= factor;
  }

  [[nodiscard]] TW_DEVICE std::uint32_t handover_address(int sharer, int index) const {
    return ptx::shared_address(&shared_.handovers[row_block() * (sharers_ - 1) + sharer - 1]) +
           Shared::Handover::offset(index, lane_index());
  }

  TW_DEVICE void hand_over(const Share<float> (&shares)[2]) {
    const auto put = [&](int index, float4 four) TW_LAMBDA {
      ptx::store_shared(handover_address(sharer(), index), bit_cast<uint4>(four));
    };
    put(0, {shares[0].reference, shares[0].sum, shares[1].reference, shares[1].sum});
    for_each_held_row([&](int r) TW_LAMBDA {
      TW_UNROLL
      for (int step = 0; step < kHeadSteps; ++step)
        put(1 + r * kHeadSteps + step, held_columns(r, step));
    });
  }

  // Adds the other sharers' outputs to row r of this warp's.
  TW_DEVICE Share<float> gather(int r, Share<float> own) {
    const auto get = [&](int sharer, int index) TW_LAMBDA {
      return bit_cast<float4>(ptx::load_shared(handover_address(sharer, index)));
    };
    const auto share_of = [&](int sharer) TW_LAMBDA {
      if (sharer == 0) return own;
      const float4 both = get(sharer, 0);
      return r == 0 ? Share<float>{both.x, both.y} : Share<float>{both.z, both.w};
    };
    const auto add = [&](int sharer, float weight) TW_LAMBDA {
      if (sharer == 0) return scale_output(r, weight);
      TW_UNROLL
      for (int step = 0; step < kHeadSteps; ++step) {
        const float4 four = get(sharer, 1 + r * kHeadSteps + step);
        output_(r, 4 * step) += weight * four.x;
        output_(r, 4 * step + 1) += weight * four.y;
        output_(r, 4 * step + 2) += weight * four.z;
        output_(r, 4 * step + 3) += weight * four.w;
      }
    };
    return gather_shares<ptx::Math>(sharers_, problem_.scales.softmax, share_of, add);
  }

  TW_DEVICE float4 held_columns(int r, int step) {
    const int c = 4 * step;
    return {output_(r, c), output_(r, c + 1), output_(r, c + 2), output_(r, c + 3)};
  }

  // Columns 4 t to 4 t + 3 of a step, in lane t of a quad.
  TW_DEVICE float4 output_columns(int r, int step) {
    const float4 held = held_columns(r, step);
    if constexpr (Config::kFloat8) return {held.x, held.z, held.y, held.w};
    // It holds 2 t, 2 t + 1 and the same 8 further on.
    const int t = lane_index() % 4;
    const auto from = [&](int lane, float near, float far) TW_LAMBDA {
      near = __shfl_sync(kWholeWarp, near, lane, 4);
      far = __shfl_sync(kWholeWarp, far, lane, 4);
      return t < 2 ? near : far;
    };
    return {from(2 * t, held.x, held.z), from(2 * t, held.y, held.w),
            from(2 * t + 1, held.x, held.z), from(2 * t + 1, held.y, held.w)};
  }

  TW_DEVICE void write_row(int r, Share<float> share) {
    const bool exists = first_row() + lane_row() + 8 * r < rows_;
    const bool leads = exists && lane_column() == 0;
    const FoldedRow row = held_[r];
    float factor = Config::kFloat8 ? scale_of(problem_.v_scale, job_.batch, kv_head()) : 1;
    if (pieces_ == 1) {
      const float closing =
          finish_gathered<ptx::Math>(share, problem_, sequence_, job_.batch, row, leads);
      factor = closing == 0 ? 0 : factor * closing;
    } else if (leads) {
      grid_.partials.share(job_.batch, row, job_.piece) = share;
    }
    TW_UNROLL
    for (int step = 0; step < kHeadSteps; ++step) {
      const float4 x = output_columns(r, step);
      const int column = 16 * step + 2 * lane_column();
      if (!exists || column >= problem_.value_size) continue;
      if (pieces_ == 1) {
        store_scaled<Element>(problem_, sequence_, job_.batch, row, column, x, factor);
      } else {
        *reinterpret_cast<float4*>(grid_.partials.output(job_.batch, row, job_.piece) + column) = {
            x.x * factor, x.y * factor, x.z * factor, x.w * factor};
      }
    }
  }

  // Those that the sequence owns, past its length.
  TW_DEVICE void write_unused_rows() const {
    const int owned = job_.rows_of(smaller(sequence_.query_rows.size(), most_tokens()));
#pragma unroll 1
    for (int index = rows_ + warp(); index < owned; index += kDecodeWarps) {
      const FoldedRow row = job_.row(index);
      finish_gathered<ptx::Math>(Share<float>{}, problem_, sequence_, job_.batch, row,
                                 lane_index() == 0);
#pragma unroll 1
      for (int column = 4 * lane_index(); column < problem_.value_size; column += 4 * kWarpSize)
        store_scaled<Element>(problem_, sequence_, job_.batch, row, column, {}, 0);
    }
  }

  const TypedProblem<float>& problem_;
  const DecodeGrid& grid_;
  Shared& shared_;
  const DecodeJob job_;
  const Sequence sequence_;
  const int rows_;  // Of the tile, that are in use.
  const int pieces_;
  const Interval keys_;
  const int sharers_;  // 1, 2 or 4 warps have the same rows.
  const FoldedRow held_[2];

  float key_scale_ = 1;
  RowState<Element, Row, true> states_[2];
  Left query_[kHeadSteps];
  Output output_{};
};

}  // namespace tw::cuda
