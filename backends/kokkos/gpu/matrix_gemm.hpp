// The GEMMs of a team on matrix cores. Each warp owns some rows (own_rows.hpp), and the other side
// streams through the scratch (panel_stream.hpp).
//
// Own rows are resident if they fit beside their accumulators. Where a whole head does not, a few
// warps share the rows, and each takes a part of the columns:
//
//            own rows    panel       scores                  output
//   warp 0   [ A0 .. ]   [ X0 X1 ]   A0 X0^T \  summed in    [ += P X0   ..      ]
//   warp 1   [ .. A1 ]               A1 X1^T /  the scratch  [ ..        += P X1 ]
//
// That needs a panel as wide as the head. Without resident rows any head size fits any scratch, but
// the rows are read again for each panel, and each slice of a wide result recomputes the scores.
#pragma once

#include "kokkos/gpu/matrix_shape.hpp"
#include "kokkos/gpu/own_rows.hpp"
#include "kokkos/gpu/panel_stream.hpp"
#include "kokkos/gpu/partial_scores.hpp"
#include "kokkos/gpu/row_writer.hpp"

namespace tw::kokkos {

// A step streams a panel of each of kTensors tensors. With kPresplit, each term of theirs comes as
// a 16-bit tensor of its own.
template <MatrixUnit Unit, class Element, class Launcher, const MatrixShape& kShape, int kTensors,
          bool kPresplit = false>
class MatrixGemm {
  using Team = typename Launcher::Team;
  using Split = Splitting<Unit, Element>;
  using Term = typename Split::Term;
  static constexpr int kBlocks = smaller(kShape.row_blocks, Unit::kMostRowBlocks);
  static constexpr int kParts = kShape.column_parts;
  static constexpr int kPartColumns = kShape.panel_columns / kParts;

 public:
  static constexpr bool kResident = kShape.own_columns == 0;
  static constexpr bool kGqaPacked = kShape.gqa_packed;
  static constexpr bool kSharesRows = kParts > 1;
  static constexpr int kThreads = kShape.threads;
  static constexpr int kStreamedRows = larger(kShape.streamed_rows, Unit::kFewestRows);

  // The hardware's exponential is within two ulps. Its other functions are too coarse for fp32.
  struct SplitMath : GpuMath<float> {
    TW_INLINE static float exp2(float x) { return Unit::Math::exp2(x); }
    TW_INLINE static float max(float a, float b) { return Unit::Math::max(a, b); }
  };

  template <int kColumns>
  struct Fragment : Unit::template Accumulator<kBlocks, kColumns> {
    using Accumulator = typename Unit::template Accumulator<kBlocks, kColumns>;
    using Math = std::conditional_t<Split::kSplits, SplitMath, typename Unit::Math>;
    static constexpr int kRows = kShape.gqa_packed ? 1 : Accumulator::kRows;
    static constexpr bool kLazyRescale = !Split::kSplits;
  };
  using Scores = Fragment<kStreamedRows>;
  using Output = Fragment<kShape.width / kParts>;

  static constexpr int kWarpRows =
      kBlocks * Unit::kSide * Scores::kRows / Scores::Accumulator::kRows;
  static constexpr int kOwnRows = kThreads / Unit::kLanes / kParts * kWarpRows;

 private:
  static constexpr int kOwnColumns = kResident ? kPartColumns : kShape.own_columns;
  static constexpr int kOwnSteps = kOwnColumns / Unit::kDepth;
  static_assert(kResident ? kShape.width == kShape.panel_columns : kParts == 1);

 public:
  using Own = OwnRows<Unit, Element, kBlocks, kOwnSteps, kShape.parked_terms, kThreads>;

 private:
  using Partials = PartialScores<Unit, Scores, kTensors, kParts, kThreads>;
  using Parking = Chunk[larger(kTensors * Own::kParkedChunks, 1)];
  static constexpr int kReservedBytes = 1024;  // For the Tiles' own use.
  // A kernel that takes any head size keeps to what every card has.
  static constexpr int kScratchBytes =
      kResident ? Launcher::kScratchBytes : smaller(Launcher::kScratchBytes, 64 << 10);
  static constexpr int kPanelBytes =
      kScratchBytes - static_cast<int>(sizeof(Partials) + sizeof(Parking)) - kReservedBytes;

 public:
  static constexpr int kPlanes = kPresplit ? Split::kTerms : 1;  // Of each tensor.
  using Stream =
      PanelStream<Unit, std::conditional_t<kPresplit, Term, Element>, Team, kThreads,
                  kTensors * kPlanes, kStreamedRows, kShape.panel_columns, kPanelBytes, kPresplit>;
  struct Scratch {
    typename Stream::Scratch panels;
    Parking parking;
    Partials partial_scores;
  };

  // The answer is the same for all of a vendor's chips, since the host plans alike for them.
  static constexpr bool kFits = static_cast<int>(sizeof(typename Stream::Scratch)) <= kPanelBytes &&
                                (kShape.parked_terms == 0 || Unit::kParksRows) &&
                                (!kResident || kTensors * (Split::kTerms - kShape.parked_terms) *
                                                       kPartColumns * sizeof(Term) <=
                                                   Unit::kResidentBytes);

  Stream stream;

  TW_INLINE MatrixGemm(const Team& team, Scratch& scratch)
      : stream(team, scratch.panels), team_(team), scratch_(scratch) {}

  [[nodiscard]] TW_INLINE int rank() const {
    return static_cast<int>(static_cast<unsigned>(team_.team_rank()) % kThreads);
  }
  // The own row of this lane's first result.
  [[nodiscard]] TW_INLINE int first_row() const { return warp_row() + Unit::first_row(); }
  [[nodiscard]] TW_INLINE int warp_row() const { return warp() / kParts * kWarpRows; }
  [[nodiscard]] TW_INLINE int warp_column() const { return warp() % kParts * kPartColumns; }

  TW_INLINE void read(Own& own, int tensor, const Operand& operand, Interval columns) const {
    columns.begin += warp_column();
    own.read(operand, columns, parking(tensor), [&](int row) TW_LAMBDA {
      return !kGqaPacked || row < kWarpRows ? warp_row() + row : -kMaxLength;
    });
  }

  // For each tensor, scores += own panel^T.
  TW_INLINE void dot(Scores* scores, const Own* own) const { dot<kTensors>(scores, own, 0, 0); }

  // The same for one tensor whose own rows are not resident, over the panel's `columns`.
  TW_INLINE void dot(Scores& scores, const Operand& operand, int tensor, Interval columns) const {
    TW_NO_UNROLL
    for (int first = 0; first < smaller(kPartColumns, columns.size()); first += kOwnColumns) {
      Own own;
      read(own, tensor, operand, {columns.begin + first, columns.end});
      dot<1>(&scores, &own, tensor, first / kChunkColumns);
    }
  }

  // Where warps share rows, these two complete the scores of each tensor. A barrier goes between.
  TW_INLINE void post_parts(const Scores* scores) const {
    scratch_.partial_scores.post(scores, rank());
  }
  TW_INLINE void sum_parts(Scores* scores) const { scratch_.partial_scores.sum(scores, rank()); }
  TW_INLINE void barrier() const { team_.team_barrier(); }

  // Adds weights times the panel to the output's nth panel of columns, of which `columns` exist.
  TW_INLINE void weigh(Output& output, int nth, Scores& weights, int tensor, int columns) const {
    constexpr int kSkipped = kResident ? kPartColumns : 64;
    TW_UNROLL
    for (int first = 0; first < kPartColumns; first += kSkipped) {
      if (!kResident && first >= columns) return;
      TW_UNROLL
      for (int row = 0; row < kStreamedRows; row += 16 * kChainSteps) {
        const Factors factors = factors_of(weights, row);
        TW_UNROLL
        for (int column = first; column < first + kSkipped; column += kChainColumns) {
          if constexpr (Split::kSplits) {
            Fragment<kChainColumns> sums{};
            weigh(sums, 0, factors, tensor, row, column);
            add(output, nth * kPartColumns + column, sums);
          } else {
            weigh(output, nth * kPartColumns + column, factors, tensor, row, column);
          }
        }
      }
    }
  }

  // Writes factor times `output` to a block's rows, in the kernel's type or float32.
  TW_INLINE void store(const Destination& to, Interval columns, Output& output,
                       float factor = 1) const {
    stream.discard();
    columns.begin += warp_column() + Unit::first_column();
    for_each_row<Output>([&](int r) TW_LAMBDA {
      const int row = to.rows.owned.begin + first_row() + Output::row_offset(r);
      if (row >= to.rows.owned.end) return;
      const bool is_live = to.rows.is_live(row);
      float values[Output::columns()];
      TW_UNROLL
      for (int c = 0; c < Output::columns(); ++c) values[c] = is_live ? output(r, c) * factor : 0;
      write_row<Unit, Element, Output>(to, row, columns, values);
    });
  }

 private:
  [[nodiscard]] TW_INLINE int warp() const { return rank() / Unit::kLanes; }

  [[nodiscard]] TW_INLINE Chunk* parking(int tensor) const {
    return scratch_.parking + (Own::kParkedChunks == 0 ? 0 : tensor * Own::kParkedChunks + rank());
  }

  // In this warp's part of the panel.
  [[nodiscard]] TW_INLINE const unsigned char* address(int tensor, int term, ChunkPlace at,
                                                       ChunkPlace beyond) const {
    at.chunk += warp_column() / kChunkColumns;
    return kPresplit ? stream.address(tensor * kPlanes + term, 0, at, beyond)
                     : stream.address(tensor, term, at, beyond);
  }

  // The results of a block of rows, from a multiple of 16 columns on.
  template <class Sums>
  TW_INLINE static float* block_of(Sums& sums, int row_block, int column) {
    return Unit::elements(sums, row_block) + column / 16 * kChunkColumns;
  }

  // On ordinary cores, which round their sums.
  template <class Sums, class Part>
  TW_INLINE static void add(Sums& sums, int column, Part& part) {
    TW_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      TW_UNROLL
      for (unsigned i = 0; i < sizeof(Part) / sizeof(float) / kBlocks; ++i)
        block_of(sums, b, column)[i] += block_of(part, b, 0)[i];
    }
  }

  // Matrix cores truncate their sums. So the products of small terms get a sum of their own, and
  // those of the largest start from zero at each step. What truncation remains is then the same in
  // every shape, so it cancels between the backward pass's scores and the forward pass's LSE.
  template <int kCount>
  TW_INLINE void dot(Scores* scores, const Own* own, int first_tensor, int first_chunk) const {
    Scores small[kCount]{};
    typename Own::Step operands[kCount];
    TW_UNROLL
    for (int i = 0; i < kOwnSteps * Split::kTerms * kCount; ++i) {
      const int step = i / kCount / Split::kTerms;
      const int term = i / kCount % Split::kTerms;
      const int nth = i % kCount;
      if (term == 0) operands[nth] = own[nth].at(step, parking(first_tensor + nth));
      TW_UNROLL
      for (int row = 0; row < kStreamedRows; row += Unit::kSide) {
        Chunk streamed[Unit::kChunks];
        TW_UNROLL
        for (int c = 0; c < Unit::kChunks; ++c) {
          streamed[c] =
              Unit::load(address(first_tensor + nth, term, Unit::streamed_place(c),
                                 {row, first_chunk + step * Unit::kDepth / kChunkColumns}));
        }
        Fragment<Unit::kSide> largest{};
        TW_UNROLL
        for (int j = 0; j < (Split::kTerms - term) * kBlocks; ++j) {
          float* sums = block_of(Split::kSplits ? small[nth] : scores[nth], j % kBlocks, row);
          if (Split::kSplits && term + j / kBlocks == 0) sums = block_of(largest, j, 0);
          Unit::template dot<Term>(sums, operands[nth].at[j / kBlocks][j % kBlocks], streamed);
        }
        if (Split::kSplits && term == 0) add(scores[nth], row, largest);
      }
    }
    TW_UNROLL
    for (int nth = 0; nth < kCount && Split::kSplits; ++nth) add(scores[nth], 0, small[nth]);
  }

  // For the same reason, split products are summed in short chains from zero, smallest first. A few
  // such chains run side by side, since each instruction waits for the one before it.
  static constexpr int kChainSteps = Split::kSplits ? smaller(kStreamedRows / 16, 2) : 1;
  static constexpr int kChainColumns = Split::kSplits ? 32 : Unit::kSide;

  struct Factors {
    decltype(Unit::to_weights(Chunk{})) at[kChainSteps][kBlocks][Split::kTerms];
  };

  TW_INLINE static Factors factors_of(Scores& weights, int first_column) {
    Factors factors;
    TW_UNROLL
    for (int i = 0; i < kChainSteps * kBlocks; ++i) {
      const auto terms = Split::of(block_of(weights, i % kBlocks, first_column + i / kBlocks * 16));
      TW_UNROLL
      for (int t = 0; t < Split::kTerms; ++t)
        factors.at[i / kBlocks][i % kBlocks][t] = Unit::to_weights(terms.at[t]);
    }
    return factors;
  }

  // Adds the chains that start at a row and a column of the panel to `sums`, from its column
  // `first`.
  template <class Sums>
  TW_INLINE void weigh(Sums& sums, int first, const Factors& factors, int tensor, int row,
                       int column) const {
    constexpr int kAcross = kChainColumns / Unit::kSide;
    TW_UNROLL
    for (int term = Split::kTerms - 1; term >= 0; --term) {
      typename Unit::Columns streamed[kChainSteps * kAcross];
      TW_UNROLL
      for (int i = 0; i < kChainSteps * kAcross; ++i) {
        const ChunkPlace block{row + i / kAcross * 16,
                               (column + i % kAcross * Unit::kSide) / kChunkColumns};
        streamed[i] = Unit::load_columns(
            [&](ChunkPlace at) TW_LAMBDA { return address(tensor, term, at, block); });
      }
      TW_UNROLL
      for (int factor = Split::kTerms - 1 - term; factor >= 0; --factor) {
        TW_UNROLL
        for (int j = 0; j < kChainSteps * kAcross * kBlocks; ++j) {
          const int i = j / kBlocks;
          Unit::template weigh<Term>(block_of(sums, j % kBlocks, first + i % kAcross * Unit::kSide),
                                     factors.at[i / kAcross][j % kBlocks][factor], streamed[i]);
        }
      }
    }
  }

  const Team& team_;
  Scratch& scratch_;
};

}  // namespace tw::kokkos
