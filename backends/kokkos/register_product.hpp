// The register-tiled products for GPUs: a team of many threads, each with a tile of the result in
// its registers.
//
// The team is kGroups groups of kLanes threads. A group shares a few rows, and its lanes split
// their columns. Kokkos grants a team just under 40 KB of fast scratch, too little for even one
// fp32 tile of Q, K and V; so operands pass through it a chunk at a time, and any head size fits.
// Every read of it is 16 bytes along the axis of the sum, or along a row of the result.
#pragma once

#include <type_traits>

#include "core/fragment.hpp"
#include "core/math.hpp"
#include "kokkos/block.hpp"

namespace tw::kokkos {

// A GPU has its own exponential, within two ulps.
template <class Real>
struct GpuMath : ExactMath<Real> {
  TW_INLINE static Real exp2(Real x) { return std::exp2(x); }
};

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

// A whole tile of a tensor's rows, from `first` on. Those that are not live read as zeros.
struct Operand {
  const View& tensor;
  Block block;
  int first;
};

// Each thread holds kRows by kKeys scores, and kRows rows of an output that is kWidth wide.
template <class Element, class Team, class Lanes, int kGroups, int kRows, int kKeys, int kWidth>
class RegisterProduct {
 public:
  using Real = RealOf<Element>;
  static constexpr int kLanes = Lanes::kLanes;
  static constexpr int kThreads = kGroups * kLanes;
  static constexpr int kRowTile = kGroups * kRows;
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

  struct alignas(kPack * sizeof(Element)) Source {
    Element at[kPack];
  };

  // A thread's part of a chunk, on its way to the scratch while the chunk before is multiplied.
  // Neighbouring threads take neighbouring packs.
  template <int kRowCount, int kColumnCount>
  struct Share {
    static constexpr int kPacks = kColumnCount / kPack;
    static constexpr int kRowsPerPass = kThreads / kPacks;
    static constexpr int kPasses = kRowCount / kRowsPerPass;
    static_assert(kThreads % kPacks == 0 && kRowCount % kRowsPerPass == 0);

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
  // The two products take turns, with a barrier between them.
  union Scratch {
    struct {
      Staged<kRowTile, kChunk> rows;
      Staged<kKeyTile, kChunk> keys;
    } dot;
    struct {
      Staged<kRowTile, kKeyTile> weights;
      Staged<kChunk, kWidth> values;
    } weigh;
  };

  TW_INLINE RegisterProduct(const Team& team, Scratch& scratch) : team_(team), scratch_(scratch) {}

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

  // The product of each of `rows` with each of `keys`, over `depth` columns.
  [[nodiscard]] TW_INLINE Scores dot(const Operand& rows, const Operand& keys, int depth) const {
    auto& staged = scratch_.dot;
    Share<kRowTile, kChunk> next_rows;
    Share<kKeyTile, kChunk> next_keys;
    const auto fetch_from = [&](int column) TW_LAMBDA {
      fetch(next_rows, rows, 0, {column, depth});
      fetch(next_keys, keys, 0, {column, depth});
    };

    Scores scores{};
    fetch_from(0);
    for (int first = 0; first < depth; first += kChunk) {
      barrier();  // Nobody still reads the scratch.
      put(staged.rows, next_rows);
      put(staged.keys, next_keys);
      barrier();  // The chunks are whole.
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
    auto& staged = scratch_.weigh;
    Share<kChunk, kWidth> next;
    fetch(next, values, 0, columns);
    TW_UNROLL
    for (int first = 0; first < kKeyTile; first += kChunk) {
      barrier();  // Nobody still reads the scratch.
      if (first == 0) post<kTransposed>(weights);
      put(staged.values, next);
      barrier();  // The weights and the chunk are whole.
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

  // Puts scores where the whole team can reach them, as posted(row, key), until the next product.
  template <bool kTransposed = false>
  TW_INLINE void post(Scores& scores) const {
    static_assert(!kTransposed || kRowTile == kKeyTile);
    for_each_element(scores, [&](Real score, int r, int c) TW_LAMBDA {
      const int row = group() + Scores::row_offset(r);
      const int key = lane() + Scores::column_offset(c);
      posted(kTransposed ? key : row, kTransposed ? row : key) = score;
    });
  }

  [[nodiscard]] TW_INLINE Real& posted(int row, int key) const {
    return scratch_.weigh.weights(row, key);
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
                     const Share<kRowCount, kColumnCount>& share) const {
    const auto [row, pack] = share.first_of(team_.team_rank());
    TW_UNROLL
    for (int pass = 0; pass < share.kPasses; ++pass) {
      Pack widened;
      TW_UNROLL
      for (int i = 0; i < kPack; ++i) widened.at[i] = widen(share.sources[pass].at[i]);
      staged.set(row + pass * share.kRowsPerPass, pack, widened);
    }
  }

  // Reads from `skip` rows into the operand, with zeros past `columns`. A pack is one load where
  // the layout allows.
  template <int kRowCount, int kColumnCount>
  TW_INLINE void fetch(Share<kRowCount, kColumnCount>& share, const Operand& operand, int skip,
                       Interval columns) const {
    const View& view = operand.tensor;
    const Interval rows = operand.block.live;
    const int first_row = operand.first + skip;
    constexpr int kRowsPerPass = Share<kRowCount, kColumnCount>::kRowsPerPass;
    const int row = share.first_of(team_.team_rank()).row;
    const int pack = share.first_of(team_.team_rank()).pack;
    const int column = columns.begin + pack * kPack;
    const auto* origin = operand.block.row<const Element>(view, 0);
    const unsigned height = column < columns.end ? rows.size() : 0;

    const auto each_pass = [&](auto read) TW_LAMBDA {
      std::int64_t offset = (first_row + row) * view.row_stride + column * view.column_stride;
      TW_UNROLL
      for (int pass = 0; pass < kRowCount;
           pass += kRowsPerPass, offset += kRowsPerPass * view.row_stride) {
        const bool exists = static_cast<unsigned>(first_row + row + pass - rows.begin) < height;
        share.sources[pass / kRowsPerPass] = exists ? read(origin + offset) : Source{};
      }
    };
    if (view.column_stride == 1 && (view.row_stride | columns.end) % kPack == 0 &&
        reinterpret_cast<std::uintptr_t>(origin) % sizeof(Source) == 0) {
      each_pass([](const Element* first)
                    TW_LAMBDA { return *reinterpret_cast<const Source*>(first); });
    } else {
      each_pass([&](const Element* first) TW_LAMBDA {
        Source source{};
        TW_UNROLL
        for (int i = 0; i < kPack; ++i) {
          if (column + i < columns.end) source.at[i] = first[i * view.column_stride];
        }
        return source;
      });
    }
  }

  const Team& team_;
  Scratch& scratch_;
};

}  // namespace tw::kokkos
