// The register-tiled GEMMs of a GPU's ordinary cores: a team of many threads, each with a tile of
// the result in its registers.
//
// The team is kGroups groups of kLanes threads. A group shares a few rows, and its lanes split
// their columns. Kokkos grants a team just under 40 KB of fast scratch, too little for even one
// fp32 tile of Q, K and V; so operands pass through it a chunk at a time, and any head size fits.
// Every read of it is 16 bytes along the axis of the sum, or along a row of the result.
#pragma once

#include <type_traits>

#include "core/fragment.hpp"
#include "kokkos/gpu/operand.hpp"

namespace tw::kokkos {

// Lanes gives kLanes, and exchange(x, bit): the x of the lane whose index differs in that bit.
// A group is at most 16 wide, so it never matters whether a warp has 32 threads or 64.
template <class RealType, class Lanes, int kRowCount, int kColumnCount, int kRowStep>
struct RegisterTile {
  using Real = RealType;
  using Math = GpuMath<Real>;
  static constexpr int kRows = kRowCount;
  static constexpr bool kLazyRescale = false;

  Real values[kRows][kColumnCount];

  TW_INLINE static constexpr int columns() { return kColumnCount; }
  TW_INLINE Real& operator()(int r, int c) { return values[r][c]; }
  TW_INLINE static constexpr int row_offset(int r) { return r * kRowStep; }
  TW_INLINE static constexpr int column_offset(int c) { return c * Lanes::kLanes; }
  TW_INLINE static bool any(bool flag) { return flag; }

  TW_INLINE static Real max_across_row(Real x) {
    TW_UNROLL
    for (int bit = 1; bit < Lanes::kLanes; bit *= 2) x = larger(x, Lanes::exchange(x, bit));
    return x;
  }

  TW_INLINE static Real sum_across_row(Real x) {
    TW_UNROLL
    for (int bit = 1; bit < Lanes::kLanes; bit *= 2) x += Lanes::exchange(x, bit);
    return x;
  }
};

// Each thread holds kRows by kKeys scores, and kRows rows of an output that is kWidth wide.
template <class Element, class Team, class Lanes, int kGroups, int kRows, int kKeys, int kWidth>
class RegisterGemm {
 public:
  using Real = RealOf<Element>;
  static constexpr int kLanes = Lanes::kLanes;
  static constexpr int kThreads = kGroups * kLanes;
  static constexpr int kQueryTile = kGroups * kRows;
  static constexpr int kKeyTile = kLanes * kKeys;
  using Scores = RegisterTile<Real, Lanes, kRows, kKeys, kGroups>;
  using Output = RegisterTile<Real, Lanes, kRows, kWidth / kLanes, kGroups>;

 private:
  static constexpr int kPack = 16 / sizeof(Real);
  static constexpr int kChunk = smaller(8 * kPack, kKeyTile);

  struct alignas(16) Pack {
    Real at[kPack];
  };

  // One pack of padding puts the same column of neighbouring rows in different banks.
  template <int kRowCount, int kColumnCount>
  struct Staged {
    Pack packs[kRowCount][kColumnCount / kPack + 1];

    [[nodiscard]] TW_INLINE Pack get(int row, int pack) const { return packs[row][pack]; }
    TW_INLINE void set(int row, int pack, Pack value) {
      // As one integer, since nvcc would store the struct member by member.
      using Bits [[gnu::may_alias]] = __uint128_t;
      *reinterpret_cast<Bits*>(&packs[row][pack]) = bit_cast<__uint128_t>(value);
    }
    TW_INLINE Real& operator()(int row, int column) {
      return packs[row][column / kPack].at[column % kPack];
    }
  };

  template <class T>
  struct alignas(kPack * sizeof(T)) Run {
    T at[kPack];
  };

  // A pack as it was loaded. Converting it any earlier than needed would wait for the load.
  using Source = Run<Element>;
  struct Float8Source {
    Run<Float8> run, unused;
  };

  // A thread's part of a chunk, on its way to the scratch while the chunk before is multiplied.
  // Neighbouring threads take neighbouring packs.
  template <int kRowCount, int kColumnCount>
  struct InFlight {
    static constexpr int kPacks = kColumnCount / kPack;
    static constexpr int kRowsPerPass = kThreads / kPacks;
    static constexpr int kPasses = ceil_div(kRowCount, kRowsPerPass);
    static_assert(kThreads % kPacks == 0 && (kPasses == 1 || kRowCount % kRowsPerPass == 0));

    // A short chunk leaves some threads with no part.
    TW_INLINE static bool has(int row) { return kRowsPerPass <= kRowCount || row < kRowCount; }

    struct Place {
      int row;
      int pack;
    };
    TW_INLINE static Place first_of(unsigned rank) {
      return {static_cast<int>(rank / kPacks), static_cast<int>(rank % kPacks)};
    }

    Source sources[kPasses];
  };

 public:
  // The two GEMMs alternate in the scratch, with a barrier between them.
  union Scratch {
    struct {
      Staged<kQueryTile, kChunk> rows;
      Staged<kKeyTile, kChunk> keys;
    } qk;
    struct {
      Staged<kQueryTile, kKeyTile> weights;
      Staged<kChunk, kWidth> values;
    } pv;
  };

  TW_INLINE RegisterGemm(const Team& team, Scratch& scratch) : team_(team), scratch_(scratch) {}

  [[nodiscard]] TW_INLINE int group() const {
    return static_cast<unsigned>(team_.team_rank()) / kLanes;
  }
  [[nodiscard]] TW_INLINE int lane() const {
    return static_cast<unsigned>(team_.team_rank()) % kLanes;
  }

  TW_INLINE void barrier() const { team_.team_barrier(); }

  // The whole tile that `keys` lie in.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    return Interval{0, kKeyTile} + keys.begin / kKeyTile * kKeyTile;
  }

  // The dot product of each of `rows` with each of `keys`, over `depth` columns.
  [[nodiscard]] TW_INLINE Scores dot(const Operand& rows, const Operand& keys, int depth) const {
    auto& staged = scratch_.qk;
    InFlight<kQueryTile, kChunk> next_rows;
    InFlight<kKeyTile, kChunk> next_keys;
    const auto fetch_from = [&](int column) TW_LAMBDA {
      fetch(next_rows, rows, 0, {column, depth});
      fetch(next_keys, keys, 0, {column, depth});
    };

    Scores scores{};
    fetch_from(0);
    for (int first = 0; first < depth; first += kChunk) {
      barrier();  // No thread still reads the scratch.
      put(staged.rows, next_rows, rows);
      put(staged.keys, next_keys, keys);
      barrier();  // The chunks are stored.
      if (first + kChunk < depth) fetch_from(first + kChunk);

      // In fp64 no wider type hides the error of a long chain, so each chunk starts a new one.
      Scores chunk{};
      Scores& sums = std::is_same_v<Real, double> ? chunk : scores;
      TW_KEEP_LOOP
      for (int pack = 0; pack < kChunk / kPack; ++pack) {
        const auto a = row_packs(staged.rows, pack);
        Pack b[kKeys];
        TW_UNROLL
        for (int c = 0; c < kKeys; ++c)
          b[c] = staged.keys.get(lane() + Scores::column_offset(c), pack);
        TW_UNROLL
        for (int i = 0; i < kPack; ++i) {
          for_each_element(
              sums, [&](Real& sum, int r, int c) TW_LAMBDA { sum += a[r].at[i] * b[c].at[i]; });
        }
      }
      if constexpr (std::is_same_v<Real, double>) {
        for_each_element(scores,
                         [&](Real& score, int r, int c) TW_LAMBDA { score += chunk(r, c); });
      }
    }
    return scores;
  }

  // Adds `weights` times some columns of `values` to `output`. With kTransposed, the sum is over
  // the weights' rows, and the output has a row for each of their keys.
  template <bool kTransposed = false>
  TW_INLINE void add_weighted(Output& output, Scores& weights, const Operand& values,
                              Interval columns) const {
    auto& staged = scratch_.pv;
    InFlight<kChunk, kWidth> next;
    fetch(next, values, 0, columns);
    TW_UNROLL
    for (int first = 0; first < kKeyTile; first += kChunk) {
      barrier();  // No thread still reads the scratch.
      if (first == 0) post<kTransposed>(weights);
      put(staged.values, next, values);
      barrier();  // The weights and the chunk are stored.
      if (first + kChunk < kKeyTile) fetch(next, values, first + kChunk, columns);

      TW_KEEP_LOOP
      for (int pack = 0; pack < kChunk / kPack; ++pack) {
        const auto a = row_packs(staged.weights, first / kPack + pack);
        TW_UNROLL
        for (int i = 0; i < kPack; ++i) {
          Pack b[Output::columns() / kPack];
          TW_UNROLL
          for (int c = 0; c < Output::columns(); c += kPack)
            b[c / kPack] = staged.values.get(pack * kPack + i, output_column(c) / kPack);
          for_each_element(output, [&](Real& sum, int r, int c) TW_LAMBDA {
            sum += a[r].at[i] * b[c / kPack].at[c % kPack];
          });
        }
      }
    }
  }

  // Puts scores where the whole team can reach them, as posted(row, key), until the next GEMM.
  template <bool kTransposed = false>
  TW_INLINE void post(Scores& scores) const {
    static_assert(!kTransposed || kQueryTile == kKeyTile);
    for_each_element(scores, [&](Real score, int r, int c) TW_LAMBDA {
      const int row = group() + Scores::row_offset(r);
      const int key = lane() + Scores::column_offset(c);
      posted(kTransposed ? key : row, kTransposed ? row : key) = score;
    });
  }

  [[nodiscard]] TW_INLINE Real& posted(int row, int key) const {
    return scratch_.pv.weights(row, key);
  }

  // Writes factor times `output` to a block's rows, in q's type or float32.
  TW_INLINE void store(const View& tensor, DType type, const Block& block, Interval columns,
                       Output& output, Real factor = 1) const {
    with_type<Element>(type, [&](auto zero) TW_LAMBDA {
      using T = decltype(zero);
      for_each_element(output, [&](Real x, int r, int c) TW_LAMBDA {
        const int row = block.owned.begin + group() + Output::row_offset(r);
        const int column = columns.begin + output_column(c);
        if (row >= block.owned.end || column >= columns.end) return;
        block.row<T>(tensor, row)[column * tensor.column_stride] =
            narrow<T>(block.is_live(row) ? x * factor : 0);
      });
    });
  }

 private:
  // One pack from each of this thread's rows.
  template <class Tile>
  [[nodiscard]] TW_INLINE PerRow<Scores, Pack> row_packs(const Tile& tile, int pack) const {
    PerRow<Scores, Pack> packs;
    for_each_row<Scores>(
        [&](int r) TW_LAMBDA { packs[r] = tile.get(group() + Scores::row_offset(r), pack); });
    return packs;
  }

  // A thread's output columns come in packs.
  [[nodiscard]] TW_INLINE int output_column(int c) const {
    return (c / kPack * kLanes + lane()) * kPack + c % kPack;
  }

  template <int kRowCount, int kColumnCount>
  TW_INLINE void put(Staged<kRowCount, kColumnCount>& staged,
                     const InFlight<kRowCount, kColumnCount>& in_flight,
                     const Operand& operand) const {
    using Parts = InFlight<kRowCount, kColumnCount>;
    const auto place = Parts::first_of(team_.team_rank());
    if (!Parts::has(place.row)) return;
    const auto each_pass = [&](auto unwrap) TW_LAMBDA {
      TW_UNROLL
      for (int pass = 0; pass < Parts::kPasses; ++pass) {
        const auto run = unwrap(in_flight.sources[pass]);
        Pack widened;
        TW_UNROLL
        for (int i = 0; i < kPack; ++i) widened.at[i] = widen(run.at[i]);
        staged.set(place.row + pass * Parts::kRowsPerPass, place.pack, widened);
      }
    };
    if constexpr (kTakesFloat8Cache<Element>) {
      if (TW_RARELY(operand.is_float8))
        return each_pass([](Source source)
                             TW_LAMBDA { return bit_cast<Float8Source>(source).run; });
    }
    each_pass([](Source source) TW_LAMBDA { return source; });
  }

  // Reads from `skip` rows into the operand, with zeros past `columns`.
  template <int kRowCount, int kColumnCount>
  TW_INLINE void fetch(InFlight<kRowCount, kColumnCount>& in_flight, const Operand& operand,
                       int skip, Interval columns) const {
    using Parts = InFlight<kRowCount, kColumnCount>;
    const View& view = operand.tensor;
    const Block& block = operand.block;
    const auto place = Parts::first_of(team_.team_rank());
    const int first_row = operand.first + skip + place.row;
    const int column = columns.begin + place.pack * kPack;
    const unsigned height = column < columns.end && Parts::has(place.row) ? block.live.size() : 0;

    // read(n) gives the pack that lies n rows below this thread's first.
    const auto each_pass = [&](auto read) TW_LAMBDA {
      TW_UNROLL
      for (int pass = 0; pass < Parts::kPasses; ++pass) {
        const int below = pass * Parts::kRowsPerPass;
        const bool exists = static_cast<unsigned>(first_row + below - block.live.begin) < height;
        in_flight.sources[pass] = exists ? read(below) : Source{};
      }
    };
    const auto run_at = [&](auto zero, int below) TW_LAMBDA {
      if (block.list && !block.is_live(first_row + below)) return Run<decltype(zero)>{};
      return read_run(block.row<const decltype(zero)>(view, first_row + below), view.column_stride,
                      {column, columns.end});
    };
    if constexpr (kTakesFloat8Cache<Element>) {
      if (TW_RARELY(operand.is_float8)) {
        return each_pass([&](int below) TW_LAMBDA {
          return bit_cast<Source>(Float8Source{run_at(Float8{}, below), {}});
        });
      }
    }
    const auto* origin = view.at<const Element>(block.batch, block.head, block.origin);
    if (block.is_strided() && view.column_stride == 1 &&
        (view.row_stride | columns.end) % kPack == 0 && starts_run(origin)) {
      const Element* first = origin + (first_row * view.row_stride + column);
      each_pass([&](int below) TW_LAMBDA {
        return *reinterpret_cast<const Source*>(first + below * view.row_stride);
      });
    } else {
      each_pass([&](int below) TW_LAMBDA { return run_at(Element{}, below); });
    }
  }

  template <class T>
  TW_INLINE static bool starts_run(const T* first) {
    return reinterpret_cast<std::uintptr_t>(first) % sizeof(Run<T>) == 0;
  }

  // The first pack of a row's `columns`: one load, where the layout allows.
  template <class T>
  TW_INLINE static Run<T> read_run(const T* row, std::int64_t stride, Interval columns) {
    const T* first = row + columns.begin * stride;
    if (stride == 1 && columns.size() >= kPack && starts_run(first))
      return *reinterpret_cast<const Run<T>*>(first);
    Run<T> run{};
    TW_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (i < columns.size()) run.at[i] = first[i * stride];
    }
    return run;
  }

  const Team& team_;
  Scratch& scratch_;
};

}  // namespace tw::kokkos
