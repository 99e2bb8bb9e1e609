// The RowTerms of a fragment's rows, in the form that differentiate_scores reads.
#pragma once

#include "core/backward.hpp"
#include "kokkos/algorithm/opaque.hpp"
#include "kokkos/algorithm/tiles.hpp"

namespace tw::kokkos {

// They are in registers, unless the Tiles stream them.
template <class Tiles>
class FragmentTerms {
  using Scores = typename Tiles::Scores;
  using Real = typename Scores::Real;
  static constexpr bool kStreamed = StreamsTerms<Tiles>;

 public:
  TW_INLINE FragmentTerms(const Tiles& tiles, const View& terms, const Block& rows, int first_row)
      : tiles_(tiles), terms_(terms), rows_(rows), first_row_(first_row) {
    if constexpr (!kStreamed) {
      for_each_row<Scores>([&](int r) TW_LAMBDA {
        const RowTerms<Real> found = read(r);
        shifts_[r] = found.shift;
        deltas_[r] = found.delta;
        states_[r] = found.dropout_state;
      });
    }
  }

  [[nodiscard]] TW_INLINE Real shift(int r) const {
    if constexpr (kStreamed) {
      return tiles_.streamed_terms(r).shift;
    } else {
      return shifts_[r];
    }
  }
  [[nodiscard]] TW_INLINE Real delta(int r) const {
    if constexpr (kStreamed) {
      return tiles_.streamed_terms(r).delta;
    } else {
      return deltas_[r];
    }
  }
  [[nodiscard]] TW_INLINE std::uint64_t dropout_state(int r) const {
    return kStreamed ? read(r).dropout_state : states_[r];
  }

 private:
  [[nodiscard]] TW_INLINE RowTerms<Real> read(int r) const {
    const int row = opaque(first_row_) + Scores::row_offset(r);
    RowTerms<Real> found;
    if (rows_.is_live(row)) found = *rows_.row<const RowTerms<Real>>(terms_, row);
    return found;
  }

  const Tiles& tiles_;
  const View& terms_;
  const Block& rows_;
  int first_row_;
  PerRow<Scores> shifts_;
  PerRow<Scores> deltas_;
  PerRow<Scores, std::uint64_t> states_;
};

// The preprocess leaves natural logarithms, which plain scores take in base 2.
template <class Terms>
struct InBase2 {
  const Terms& terms;

  [[nodiscard]] TW_INLINE float shift(int r) const { return terms.shift(r) * kLog2E<float>; }
  [[nodiscard]] TW_INLINE float delta(int r) const { return terms.delta(r); }
  [[nodiscard]] TW_INLINE static std::uint64_t dropout_state(int /*r*/) { return 0; }
};

}  // namespace tw::kokkos
