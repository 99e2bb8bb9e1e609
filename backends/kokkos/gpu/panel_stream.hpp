// Streams panels of a few tensors through a team's scratch, one step ahead of the GEMMs. A panel in
// flight is in one of three places:
//
//   the other buffer   16-bit elements are copied there asynchronously.
//   a landing area     So is fp32. Each thread then splits what it copied, once for the whole team.
//   registers          On cards with no asynchronous copy, and where the scratch is too small.
#pragma once

#include "kokkos/algorithm/opaque.hpp"
#include "kokkos/gpu/run_reader.hpp"
#include "kokkos/gpu/term_planes.hpp"

namespace tw::kokkos {

// A step brings a panel of each of kTensors. They are double-buffered if kScratchBytes is enough.
// With kInterleaved, their columns lie as those of TermPlanes do.
template <MatrixUnit Unit, class Element, class Team, int kThreads, int kTensors, int kRows,
          int kColumns, int kScratchBytes, bool kInterleaved>
class PanelStream {
  using Split = Splitting<Unit, Element>;

  // Rows are an odd number of chunks apart, so eight of them cover every bank. They are also
  // shuffled, so that neighbours are half of the banks apart.
  struct alignas(16) Panel {
    static constexpr int kPitch = (kColumns / kChunkColumns + 1) * sizeof(Chunk);
    unsigned char bytes[Split::kTerms][kRows * kPitch];

    // Adding a multiple of eight rows, or any chunks, adds a constant.
    TW_INLINE static constexpr int offset(ChunkPlace at) {
      const int row = (at.row & ~7) | (at.row & 1) << 2 | (at.row & 6) >> 1;
      return row * kPitch + at.chunk * static_cast<int>(sizeof(Chunk));
    }
  };
  static constexpr int kStepBytes = kTensors * sizeof(Panel);
  static constexpr int kLandingBytes = kTensors * kRows * kColumns * sizeof(Element);
  static constexpr bool kLands =
      AsyncCopies<Unit> && Split::kSplits && kLandingBytes + kStepBytes <= kScratchBytes;
  static constexpr int kLandingUsed = kLands ? kLandingBytes : 0;
  static constexpr int kBuffers = kLandingUsed + 2 * kStepBytes <= kScratchBytes ? 2 : 1;
  static constexpr bool kIsDirect = AsyncCopies<Unit> && !Split::kSplits && kBuffers == 2;
  static constexpr bool kIsAsync = kIsDirect || kLands;

 public:
  struct alignas(Chunk) Scratch {
    unsigned char bytes[kBuffers * kStepBytes + kLandingUsed];
  };

  TW_INLINE PanelStream(const Team& team, Scratch& scratch) : team_(team), scratch_(scratch) {}

  // A regular operand is aligned, and its rows are one 32-bit stride apart. A thread can then
  // follow its tiles with a Cursor.
  TW_INLINE static bool is_regular(const Operand& operand, int size) {
    const std::int64_t stride = operand.tensor.row_stride;
    return Reader::is_aligned(operand, size) && operand.block.is_strided() &&
           stride == static_cast<int>(stride);
  }

  // Where a thread's part of a tile starts. It moves from tile to tile, since the compiler would
  // work out anything else from the start each time.
  struct Cursor {
    const Element* first;

    TW_INLINE void move(const View& tensor, int rows) {
      first = opaque(first + std::int64_t{rows} * static_cast<int>(tensor.row_stride));
    }
  };

  [[nodiscard]] TW_INLINE Cursor cursor_at(const Operand& operand) const {
    const ChunkPlace at = copied_place(rank());
    const Block& block = operand.block;
    return {operand.tensor.at<const Element>(block.batch, block.head,
                                             block.origin + operand.first + at.row) +
            place_of(at.chunk * kCopiedColumns)};
  }

  // Starts to bring a tensor's next panel, from columns.begin on.
  TW_INLINE void fetch(int tensor, const Operand& operand, Interval columns) {
    View view = operand.tensor;
    view.row_stride = opaque(view.row_stride);
    view.column_stride = opaque(view.column_stride);
    Operand source{view, operand.block, operand.first, operand.is_float8};
    source.block.batch = opaque(source.block.batch);
    source.block.head = opaque(source.block.head);
    const unsigned thread = opaque(rank());
    const auto place = [&](int pass) TW_LAMBDA {
      return ChunkPlace{copied_place(thread).row + pass * kRowsPerPass, copied_place(thread).chunk};
    };
    if constexpr (kIsAsync) {
      Reader::copy(source, columns, kAbreast, place, [&](int pass, int nth) TW_LAMBDA {
        return copy_target(tensor, pass, nth, thread);
      });
    } else {
      in_flight_[tensor].read(source, columns, kAbreast, place);
    }
  }

  // The same for a regular operand, with no branch.
  TW_INLINE void fetch(int tensor, const Operand& operand, Interval columns, Cursor cursor) {
    constexpr int kInAChunk = sizeof(Chunk) / sizeof(Element);
    constexpr int kOfRun = kChunkColumns / kInAChunk;
    const ChunkPlace at = copied_place(rank());
    const Interval live = operand.block.live;
    TW_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool is_live =
          static_cast<unsigned>(operand.first - live.begin + at.row + pass * kRowsPerPass) <
          static_cast<unsigned>(live.size());
      const Element* row = opaque(cursor.first + place_of(columns.begin));
      TW_UNROLL
      for (int i = 0; i < kAcross * kOfRun; ++i) {
        const int column = kIsAsync
                               ? i * kAbreast * kInAChunk
                               : i / kOfRun * kAbreast * kChunkColumns + i % kOfRun * kInAChunk;
        const bool exists =
            is_live & (at.chunk * kCopiedColumns < columns.end - columns.begin - column);
        if constexpr (kIsAsync) {
          Unit::copy_async(copy_target(tensor, pass, i, rank()), row + place_of(column), exists);
        } else {
          in_flight_[tensor].runs[pass * kAcross + i / kOfRun].chunks[i % kOfRun] =
              Unit::load_global(row + place_of(column), exists);
        }
      }
      cursor.move(operand.tensor, kRowsPerPass);
    }
  }

  // Gives up the panels that were fetched, before others are fetched instead or the team ends.
  TW_INLINE static void discard() {
    if constexpr (kIsAsync) Unit::wait_for_copies();
  }

  // Makes the fetched panels those of the GEMMs, and has fetch_all(is_regular) fetch the next. That
  // is inlined twice, so that regular operands pass one branch for all the others' cases.
  template <class FetchAll>
  TW_INLINE void advance(bool is_regular, FetchAll fetch_all) {
    const auto fetch_next = [&]() TW_LAMBDA {
      if (TW_RARELY(!is_regular)) return fetch_all(false);
      fetch_all(true);
    };
    if constexpr (kBuffers == 1) team_.team_barrier();  // No warp still reads the panels.
    if constexpr (kBuffers == 2) buffer_ = kStepBytes - buffer_;
    if constexpr (kIsAsync) Unit::wait_for_copies();
    if constexpr (!kIsDirect) {
      store_in_flight();
      // After the barrier, the compiler would save registers by sinking the loads to their stores.
      fetch_next();
    }
    team_.team_barrier();  // The panels are stored, and no warp still reads those before them.
    if constexpr (kIsDirect) fetch_next();
  }

  // The same, and then use(), which reads the panels. Regular direct copies start only after that,
  // since its reads would queue behind them.
  template <class FetchAll, class Use>
  TW_INLINE void advance(bool is_regular, FetchAll fetch_all, Use use) {
    advance(is_regular, [&](bool regular) TW_LAMBDA {
      if (!kIsDirect || !regular) fetch_all(regular);
    });
    use();
    if (kIsDirect && is_regular) fetch_all(true);
  }

  // In the panel of the GEMMs. `at` differs from lane to lane, and `beyond` does not.
  [[nodiscard]] TW_INLINE const unsigned char* address(int tensor, int term, ChunkPlace at,
                                                       ChunkPlace beyond) const {
    return address(buffer_, tensor, term, at, beyond);
  }

 private:
  // A thread takes several runs from one row rather than from several, which saves addresses.
  static constexpr int kAbreast = larger(kThreads / kRows, 8);
  static constexpr int kRowsPerPass = kThreads / kAbreast;
  static constexpr int kPasses = kRows / kRowsPerPass;
  static constexpr int kAcross = kColumns / kChunkColumns / kAbreast;
  static_assert(kRowsPerPass % 8 == 0 && kAcross > 0);
  // From a thread's first column to its neighbour's.
  static constexpr int kCopiedColumns = kIsAsync ? sizeof(Chunk) / sizeof(Element) : kChunkColumns;
  using Reader = RunReader<Unit, Element, kPasses, kAcross>;

  [[nodiscard]] TW_INLINE unsigned rank() const {
    return static_cast<unsigned>(team_.team_rank()) % kThreads;
  }
  TW_INLINE static constexpr int place_of(int column) {
    return kInterleaved ? TermPlanes::place_of(column) : column;
  }
  TW_INLINE static ChunkPlace copied_place(unsigned rank) {
    return {static_cast<int>(rank / kAbreast), static_cast<int>(rank % kAbreast)};
  }

  [[nodiscard]] TW_INLINE unsigned char* address(int buffer, int tensor, int term, ChunkPlace at,
                                                 ChunkPlace beyond) const {
    constexpr int kTermBytes = sizeof(Panel) / Split::kTerms;
    return scratch_.bytes + opaque(buffer + Panel::offset(at)) +
           ((tensor * Split::kTerms + term) * kTermBytes + Panel::offset(beyond));
  }

  [[nodiscard]] TW_INLINE unsigned char* landing(int tensor, int pass, int nth,
                                                 unsigned rank) const {
    const unsigned slot = ((tensor * kPasses + pass) * 2 * kAcross + nth) * kThreads + rank;
    return scratch_.bytes + kBuffers * kStepBytes + slot * sizeof(Chunk);
  }

  [[nodiscard]] TW_INLINE unsigned char* copy_target(int tensor, int pass, int nth,
                                                     unsigned rank) const {
    if constexpr (kLands) return landing(tensor, pass, nth, rank);
    return address(kStepBytes - buffer_, tensor, 0, copied_place(rank),
                   {pass * kRowsPerPass, nth * kAbreast});
  }

  TW_INLINE void store_in_flight() const {
    constexpr int kRuns = kTensors * kPasses * kAcross;
    float products = 0;
    TW_UNROLL
    for (int i = 0; i < kRuns; ++i) store_run</*kKeepsInfinity=*/!kLands>(i, products);
    // Looking out for infinities costs half as much again as splitting, so it is a second try.
    if constexpr (kLands) {
      if (TW_RARELY(!(std::fabs(products) < kInfinity<float>))) {
        TW_NO_UNROLL
        for (int i = 0; i < kRuns; ++i) store_run</*kKeepsInfinity=*/true>(i, products);
      }
    }
  }

  // Adds the products of pairs of elements that have landed, which any infinity leaves not finite.
  template <bool kKeepsInfinity>
  TW_INLINE void store_run(int nth, float& products) const {
    const int tensor = nth / (kPasses * kAcross);
    const int pass = nth / kAcross % kPasses;
    const int across = nth % kAcross;
    if constexpr (kLands) {
      const auto floats = bit_cast<typename Split::Floats>(
          Run<Element>{Unit::load(landing(tensor, pass, 2 * across, rank())),
                       Unit::load(landing(tensor, pass, 2 * across + 1, rank()))});
      const auto terms = Split::template of<kKeepsInfinity>(floats.at);
      // The two chunks are not neighbours in their row, so each becomes half a chunk of each term.
      TW_UNROLL
      for (int i = 0; i < 2 * Split::kTerms; ++i) {
        const std::uint32_t* words = terms.at[i / 2].words + i % 2 * 2;
        const ChunkPlace beyond{pass * kRowsPerPass, (2 * across + i % 2) * kAbreast / 2};
        Unit::store(address(buffer_, tensor, i / 2, {copied_place(rank()).row, 0}, beyond) +
                        copied_place(rank()).chunk * sizeof(HalfChunk),
                    HalfChunk{words[0], words[1]});
      }
      TW_UNROLL
      for (int i = 0; i < kChunkColumns; i += 2) products += floats.at[i] * floats.at[i + 1];
    } else {
      const auto terms = Split::template of<kKeepsInfinity>(in_flight_[tensor].at(pass, across));
      TW_UNROLL
      for (int t = 0; t < Split::kTerms; ++t)
        Unit::store(address(buffer_, tensor, t, copied_place(rank()),
                            {pass * kRowsPerPass, across * kAbreast}),
                    terms.at[t]);
    }
  }

  const Team& team_;
  Scratch& scratch_;
  int buffer_ = 0;  // Where the panels of the GEMMs start, in bytes.
  Reader in_flight_[kTensors];
};

}  // namespace tw::kokkos
