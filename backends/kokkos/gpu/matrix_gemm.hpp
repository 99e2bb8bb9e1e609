// The GEMMs of a team on matrix cores. Each warp owns some rows, and reads them straight from the
// tensor into its registers. The other side streams through the scratch, a panel at a time:
//
//   registers   panel n + 1, from the tensor   | into the scratch |  panel n + 2
//   GEMMs       with panel n                   |     barrier      |  with panel n + 1
//
// The trip through registers is where any stride is gathered, fp8 is widened and fp32 is split. It
// also keeps the scratch within the 40 KB that Kokkos grants, whatever the head size.
#pragma once

#include "kokkos/gpu/run_reader.hpp"

namespace tw::kokkos {

struct MatrixShape {
  int streamed_rows;  // Of a panel. A unit that needs more gets its fewest.
  int panel_columns;
  int width;  // The columns of a result that one team computes. Wider ones take several.
  bool resident = false;  // Whether the own rows stay in registers. No head is then over a panel.
  int own_columns = panel_columns;  // How many of them are in registers at a time.
  int threads = 256;
  int teams_per_sm = 1;
  bool gqa_packed = false;  // Whether each of a lane's rows must be able to have its own head.
};

// A step streams a panel of each of kTensors tensors.
template <MatrixUnit Unit, class Element, class Team, MatrixShape kShape, int kTensors>
class MatrixGemm {
  using Split = Splitting<Unit, Element>;
  using Term = typename Split::Term;

 public:
  static constexpr int kStreamedRows = larger(kShape.streamed_rows, Unit::kFewestRows);
  static constexpr int kPanelColumns = kShape.panel_columns;

  template <int kColumns>
  struct Fragment : Unit::template Accumulator<kColumns> {
    using Accumulator = typename Unit::template Accumulator<kColumns>;
    using Math = std::conditional_t<Split::kSplits, GpuMath<float>, typename Unit::Math>;
    static constexpr int kRows = kShape.gqa_packed ? 1 : Accumulator::kRows;
    static constexpr bool kLazyRescale = !Split::kSplits;
  };
  using Scores = Fragment<kStreamedRows>;
  using Output = Fragment<kShape.width>;

  static constexpr int kWarpRows = Unit::kSide * Scores::kRows / Scores::Accumulator::kRows;
  static constexpr int kOwnRows = kShape.threads / Unit::kLanes * kWarpRows;

  // Rows are an odd number of chunks apart, so eight of them cover every bank. They are also
  // shuffled, so that neighbours are half of the banks apart.
  struct alignas(16) Panel {
    static constexpr int kPitch = (kPanelColumns / kChunkColumns + 1) * sizeof(Chunk);
    unsigned char bytes[Split::kTerms][kStreamedRows * kPitch];

    // Adding a multiple of eight rows, or any chunks, adds a constant.
    TW_INLINE static constexpr int offset(ChunkPlace at) {
      const int row = (at.row & ~7) | (at.row & 1) << 2 | (at.row & 6) >> 1;
      return row * kPitch + at.chunk * static_cast<int>(sizeof(Chunk));
    }
  };
  static constexpr int kBuffers = 2 * kTensors * sizeof(Panel) <= Unit::kScratchBytes ? 2 : 1;
  struct Scratch {
    Panel panels[kBuffers][kTensors];
  };
  static_assert(sizeof(Scratch) <= Unit::kScratchBytes);

  static constexpr int kOwnSteps = kShape.own_columns / Unit::kDepth;
  using Own = RunReader<Unit, Element, Unit::kChunks, kOwnSteps>;

  TW_INLINE MatrixGemm(const Team& team, Scratch& scratch) : team_(team), scratch_(scratch) {}

  // The own row of this lane's first result.
  [[nodiscard]] TW_INLINE int first_row() const { return warp_row() + Unit::first_row(); }
  [[nodiscard]] TW_INLINE int warp_row() const {
    return static_cast<int>(rank() / Unit::kLanes) * kWarpRows;
  }

  // Starts to read a tensor's next panel, from columns.begin on.
  TW_INLINE void fetch(int tensor, const Operand& operand, Interval columns) {
    in_flight_[tensor].read(operand, columns, 0, [&](int pass) TW_LAMBDA {
      const ChunkPlace first = copied_place();
      // A thread that has no part in a short panel takes a row that no tile has.
      return ChunkPlace{is_copier() ? first.row + pass * kRowsPerPass : -kMaxLength, first.chunk};
    });
  }

  // Makes the fetched panels those of the GEMMs. fetch_next() goes before the barrier, since the
  // compiler would otherwise save registers by sinking its loads to their stores.
  template <class FetchNext>
  TW_INLINE void advance(FetchNext fetch_next) {
    if constexpr (kBuffers == 1) team_.team_barrier();  // No warp still reads the panels.
    buffer_ = (buffer_ + 1) % kBuffers;
    TW_UNROLL
    for (int i = 0; i < kTensors * kPasses && is_copier(); ++i) {
      const auto terms =
          Split::template of</*kKeepsInfinity=*/true>(in_flight_[i / kPasses].at(i % kPasses, 0));
      TW_UNROLL
      for (int t = 0; t < Split::kTerms; ++t)
        Unit::store(address(i / kPasses, t, copied_place(), {i % kPasses * kRowsPerPass, 0}),
                    terms.at[t]);
    }
    fetch_next();
    team_.team_barrier();  // The panels are stored, and no warp still reads those before them.
  }

  TW_INLINE void read(Own& own, const Operand& operand, Interval columns) const {
    own.read(operand, columns, Unit::kDepth / kChunkColumns, [&](int i) TW_LAMBDA {
      const ChunkPlace at = Unit::own_place(i);
      const bool is_used = !kShape.gqa_packed || at.row < kWarpRows;
      return ChunkPlace{is_used ? warp_row() + at.row : -kMaxLength, at.chunk};
    });
  }

  // scores += own panel^T, over the panel's `columns`. Resident rows have been read already.
  TW_INLINE void dot(Scores& scores, Own& own, const Operand& operand, int tensor,
                     Interval columns) const {
    if constexpr (kShape.resident) {
      dot(scores, own, tensor, 0);
    } else {
      TW_NO_UNROLL
      for (int first = 0; first < smaller(kPanelColumns, columns.size());
           first += kShape.own_columns) {
        read(own, operand, {columns.begin + first, columns.end});
        dot(scores, own, tensor, first / kChunkColumns);
      }
    }
  }

  // Adds weights times the panel to the output's nth panel of columns, of which `columns` exist.
  TW_INLINE void weigh(Output& output, int nth, Scores& weights, int tensor, int columns) const {
    float* sums = Unit::elements(output) + nth * kPanelColumns / Unit::kSide * kBlockElements;
    TW_UNROLL
    for (int first = 0; first < kPanelColumns; first += kSkippedColumns) {
      if (!kShape.resident && first >= columns) return;
      TW_UNROLL
      for (int step = 0; step < kStreamedRows / 16; ++step) {
        const auto terms = Split::of(Unit::elements(weights) + kChunkColumns * step);
        decltype(Unit::to_weights(Chunk{})) factors[Split::kTerms];
        TW_UNROLL
        for (int t = 0; t < Split::kTerms; ++t) factors[t] = Unit::to_weights(terms.at[t]);
        TW_UNROLL
        for (int column = first; column < first + kSkippedColumns; column += Unit::kSide) {
          typename Unit::Columns streamed[Split::kTerms];
          TW_UNROLL
          for (int t = 0; t < Split::kTerms; ++t) {
            streamed[t] = Unit::load_columns([&](ChunkPlace at) TW_LAMBDA {
              return address(tensor, t, at, {16 * step, column / kChunkColumns});
            });
          }
          Split::template add_products<kBlockElements>(
              sums + column / Unit::kSide * kBlockElements,
              [&](float* block, int a, int b)
                  TW_LAMBDA { Unit::template weigh<Term>(block, factors[a], streamed[b]); });
        }
      }
    }
  }

  // Writes factor times `output` to a block's rows, in the kernel's type or float32.
  TW_INLINE void store(const Destination& to, Interval columns, Output& output,
                       float factor = 1) const {
    columns.begin += Unit::first_column();
    const std::int64_t stride = to.tensor.column_stride;
    with_type<Element>(to.type, [&](auto zero) TW_LAMBDA {
      using T = decltype(zero);
      for_each_row<Output>([&](int r) TW_LAMBDA {
        const int row = to.rows.owned.begin + first_row() + Output::row_offset(r);
        if (row >= to.rows.owned.end) return;
        T* first = to.rows.row<T>(to.tensor, row) + columns.begin * stride;
        const bool is_live = to.rows.is_live(row);
        TW_UNROLL
        for (int c = 0; c < Output::columns(); ++c) {
          if (Output::column_offset(c) < columns.size())
            first[Output::column_offset(c) * stride] =
                rounded<T>(is_live ? output(r, c) * factor : 0);
        }
      });
    });
  }

 private:
  static constexpr int kBlockElements = Unit::kSide * Unit::kSide / Unit::kLanes;
  static constexpr int kSkippedColumns = kShape.resident ? kPanelColumns : 64;
  static constexpr int kRowChunks = kPanelColumns / kChunkColumns;
  static constexpr int kRowsPerPass = kShape.threads / kRowChunks;
  static constexpr int kPasses = ceil_div(kStreamedRows, kRowsPerPass);
  static_assert(kRowsPerPass % 8 == 0 && (!kShape.resident || kShape.own_columns == kPanelColumns));

  [[nodiscard]] TW_INLINE unsigned rank() const {
    return static_cast<unsigned>(team_.team_rank()) % kShape.threads;
  }
  [[nodiscard]] TW_INLINE ChunkPlace copied_place() const {
    return {static_cast<int>(rank() / kRowChunks), static_cast<int>(rank() % kRowChunks)};
  }
  [[nodiscard]] TW_INLINE bool is_copier() const { return copied_place().row < kStreamedRows; }

  // `at` differs from lane to lane, and `beyond` does not.
  [[nodiscard]] TW_INLINE unsigned char* address(int tensor, int term, ChunkPlace at,
                                                 ChunkPlace beyond) const {
    return scratch_.panels[buffer_][tensor].bytes[term] + Panel::offset(at) + Panel::offset(beyond);
  }

  TW_INLINE void dot(Scores& scores, const Own& own, int tensor, int first_chunk) const {
    TW_UNROLL
    for (int step = 0; step < kOwnSteps; ++step) {
      Chunk held[Split::kTerms][Unit::kChunks];
      TW_UNROLL
      for (int i = 0; i < Unit::kChunks; ++i) {
        const auto terms = Split::of(own.at(i, step));
        TW_UNROLL
        for (int t = 0; t < Split::kTerms; ++t) held[t][i] = terms.at[t];
      }
      TW_UNROLL
      for (int row = 0; row < kStreamedRows; row += Unit::kSide) {
        Chunk streamed[Split::kTerms][Unit::kChunks];
        TW_UNROLL
        for (int i = 0; i < Split::kTerms * Unit::kChunks; ++i) {
          streamed[i / Unit::kChunks][i % Unit::kChunks] =
              Unit::load(address(tensor, i / Unit::kChunks, Unit::streamed_place(i % Unit::kChunks),
                                 {row, first_chunk + step * Unit::kDepth / kChunkColumns}));
        }
        Split::template add_products<kBlockElements>(
            Unit::elements(scores) + row / Unit::kSide * kBlockElements,
            [&](float* block, int a, int b)
                TW_LAMBDA { Unit::template dot<Term>(block, held[a], streamed[b]); });
      }
    }
  }

  template <class T>
  TW_INLINE static T rounded(float x) {
    if constexpr (std::is_same_v<T, float>) {
      return x;
    } else {
      return T{static_cast<std::uint16_t>(Unit::template pack<T>(x, 0))};
    }
  }

  const Team& team_;
  Scratch& scratch_;
  int buffer_ = 0;
  RunReader<Unit, Element, kPasses, 1> in_flight_[kTensors];
};

}  // namespace tw::kokkos
