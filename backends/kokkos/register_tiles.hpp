// The tiles of forward.hpp for a GPU: a team of many threads, each with a tile of the scores and of
// the output in its registers.
//
// The team is kGroups groups of kLanes threads. A group shares a few query rows, and its lanes
// split their columns. Kokkos grants a team just under 40 KB of fast scratch, too little for even
// one fp32 tile of Q, K and V; so operands pass through it a chunk at a time, and any head size
// fits. Every read of it is 16 bytes along the axis of the sum, or along a row of V.
#pragma once

#include <type_traits>

#include "core/forward.hpp"
#include "core/math.hpp"
#include "core/schedule.hpp"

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

// A team computes kWidth columns of the output; wider values take several teams.
template <class ElementType, class Team, class Lanes, int kGroups, int kWidth>
class RegisterTiles {
 public:
  using Element = ElementType;
  using Real = std::conditional_t<std::is_same_v<Element, double>, double, float>;

 private:
  static constexpr int kLanes = Lanes::kLanes;
  static constexpr int kPack = 16 / sizeof(Real);
  static constexpr int kRows = 2 * kPack;  // For each thread.
  static constexpr int kKeys = 4;
  static constexpr int kColumns = kWidth / kLanes;

 public:
  static constexpr int kThreads = kGroups * kLanes;
  static constexpr int kQueryTile = kGroups * kRows;
  static constexpr int kKeyTile = kLanes * kKeys;
  static constexpr int kMostBlocks = 1;
  using Scores = RegisterTile<Real, Lanes, kRows, kKeys, kGroups>;

 private:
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
    TW_INLINE void set_element(int row, int column, Real value) {
      packs[row][column / kPack].at[column % kPack] = value;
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
      Staged<kQueryTile, kChunk> q;
      Staged<kKeyTile, kChunk> k;
    } first;
    struct {
      Staged<kQueryTile, kKeyTile> weights;
      Staged<kChunk, kWidth> v;
    } second;
  };

  TW_INLINE RegisterTiles(const Team& team, const Problem& problem, int first_column,
                          Scratch& scratch)
      : team_(team), problem_(problem), first_column_(first_column), scratch_(scratch) {}

  TW_INLINE Interval start(QueryTile tile) {
    tile_ = tile;
    kv_head_ = problem_.kv_head_of(tile.head);
    return rows_of(0);
  }

  [[nodiscard]] TW_INLINE static int blocks() { return 1; }
  [[nodiscard]] TW_INLINE bool writes_lse() const { return lane() == 0 && first_column_ == 0; }

  [[nodiscard]] TW_INLINE Interval rows_of(int /*block*/) const {
    return {tile_.first_row, smaller(tile_.first_row + kQueryTile, problem_.queries)};
  }

  [[nodiscard]] TW_INLINE Corner corner(int /*block*/, int key) const {
    return {tile_.batch, tile_.head, tile_.first_row + group(), key + lane()};
  }

  // Scores always span a whole tile. The keys outside `keys` read as zeros.
  [[nodiscard]] TW_INLINE static Interval span_of(Interval keys) {
    const int first = keys.begin / kKeyTile * kKeyTile;
    return {first, first + kKeyTile};
  }

  TW_INLINE static void stage(Interval /*keys*/) {}

  TW_INLINE Scores multiply_keys(int block, Interval keys) {
    auto& [q, k] = scratch_.first;
    Share<kQueryTile, kChunk> next_q;
    Share<kKeyTile, kChunk> next_k;
    const auto fetch_from = [&](int column) TW_LAMBDA {
      const Interval columns{column, problem_.head_size};
      fetch(next_q, problem_.q, tile_.head, tile_.first_row, rows_of(block), columns);
      fetch(next_k, problem_.k, kv_head_, span_of(keys).begin, keys, columns);
    };

    Scores scores{};
    fetch_from(0);
    for (int first = 0; first < problem_.head_size; first += kChunk) {
      team_.team_barrier();  // Nobody still reads the scratch.
      put(q, next_q);
      put(k, next_k);
      team_.team_barrier();  // The chunks are whole.
      if (first + kChunk < problem_.head_size) fetch_from(first + kChunk);

      // In fp64 no wider type hides the error of a long chain, so each chunk starts a new one.
      Scores chunk{};
      Scores& sums = std::is_same_v<Real, double> ? chunk : scores;
      TW_KEEP_LOOP
      for (int pack = 0; pack < kChunk / kPack; ++pack) {
        const auto a = row_packs(q, pack);
        Pack b[kKeys];
        TW_UNROLL
        for (int c = 0; c < kKeys; ++c) b[c] = k.get(lane() + Scores::column_offset(c), pack);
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

  TW_INLINE void accumulate_values(int /*block*/, Interval keys, Scores& scores,
                                   const PerRow<Scores>& rescale) {
    auto& weights = scratch_.second.weights;
    auto& v = scratch_.second.v;
    Share<kChunk, kWidth> next_v;
    const auto fetch_from = [&](int key) TW_LAMBDA {
      fetch(next_v, problem_.v, kv_head_, span_of(keys).begin + key, keys,
            {first_column_, problem_.value_size});
    };

    fetch_from(0);
    scale_rows(output_, rescale);
    TW_UNROLL
    for (int first = 0; first < kKeyTile; first += kChunk) {
      team_.team_barrier();  // Nobody still reads the scratch.
      if (first == 0) {
        for_each_element(scores, [&](Real weight, int r, int c) TW_LAMBDA {
          weights.set_element(group() + Scores::row_offset(r), lane() + Scores::column_offset(c),
                              weight);
        });
      }
      put(v, next_v);
      team_.team_barrier();  // The weights and the chunk are whole.
      if (first + kChunk < kKeyTile) fetch_from(first + kChunk);

      TW_KEEP_LOOP
      for (int pack = 0; pack < kChunk / kPack; ++pack) {
        const auto a = row_packs(weights, first / kPack + pack);
        TW_UNROLL
        for (int i = 0; i < kPack; ++i) {
          Pack b[kColumns / kPack];
          TW_UNROLL
          for (int c = 0; c < kColumns; c += kPack)
            b[c / kPack] = v.get(pack * kPack + i, output_column(c) / kPack);
          for_each_element(output_, [&](Real& sum, int r, int c) TW_LAMBDA {
            sum += a[r].at[i] * b[c / kPack].at[c % kPack];
          });
        }
      }
    }
  }

  TW_INLINE void store(int /*block*/, const PerRow<Scores>& factors) {
    normalise(output_, factors);
    for_each_element(output_, [&](Real x, int r, int c) TW_LAMBDA {
      const int row = tile_.first_row + group() + Scores::row_offset(r);
      const int column = first_column_ + output_column(c);
      if (row >= problem_.queries || column >= problem_.value_size) return;
      const std::int64_t offset = column * problem_.out.column_stride;
      if (problem_.out_type == DType::kFloat32) {
        problem_.out.at<float>(tile_.batch, tile_.head, row)[offset] = narrow<float>(x);
      } else {
        problem_.out.at<Element>(tile_.batch, tile_.head, row)[offset] = narrow<Element>(x);
      }
    });
  }

 private:
  [[nodiscard]] TW_INLINE int group() const {
    return static_cast<unsigned>(team_.team_rank()) / kLanes;
  }
  [[nodiscard]] TW_INLINE int lane() const {
    return static_cast<unsigned>(team_.team_rank()) % kLanes;
  }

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

  // Reads from (first_row, columns.begin) on, with zeros outside `rows` and `columns`. A pack is
  // one load where the layout allows.
  template <int kRowCount, int kColumnCount>
  TW_INLINE void fetch(Share<kRowCount, kColumnCount>& share, const View& view, int head,
                       int first_row, Interval rows, Interval columns) const {
    constexpr int kRowsPerPass = Share<kRowCount, kColumnCount>::kRowsPerPass;
    const int row = share.first_of(team_.team_rank()).row;
    const int pack = share.first_of(team_.team_rank()).pack;
    const int column = columns.begin + pack * kPack;
    const auto* origin = view.at<const Element>(tile_.batch, head);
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
  const Problem& problem_;
  int first_column_;
  Scratch& scratch_;
  QueryTile tile_{};
  int kv_head_ = 0;
  RegisterTile<Real, Lanes, kRows, kColumns, kGroups> output_{};
};

}  // namespace tw::kokkos
