// RowTerms as differentiate_scores asks for them, for each way in which a fragment can lie.
#pragma once

#include "hip/accumulator.cuh"
#include "hip/policies.hpp"
#include "hip/terms_table.hpp"

namespace tw::hip {

// Of a lane's one row.
struct LaneTerms {
  RowTerms<float> terms;

  [[nodiscard]] TW_DEVICE float shift(int) const { return terms.shift; }
  [[nodiscard]] TW_DEVICE float delta(int) const { return terms.delta; }
  [[nodiscard]] TW_DEVICE std::uint64_t dropout_state(int) const { return terms.dropout_state; }
  [[nodiscard]] TW_DEVICE bool sees_nothing() const { return terms.shift == -kInfinity<float>; }
};

// Of a streamed tile's rows, in LDS. Half a wave wants the same rows, so every read is a broadcast.
class alignas(128) SharedTerms {
 public:
  template <bool kModified>
  TW_DEVICE void store(int row, const RowTerms<float>& terms) {
    isa::store_shared(shifts_ + row * sizeof(float), terms.shift);
    isa::store_shared(deltas_ + row * sizeof(float), terms.delta);
    if constexpr (kModified) {
      isa::store_shared(states_ + row * sizeof(std::uint64_t), terms.dropout_state);
    }
  }

  [[nodiscard]] TW_DEVICE float shift(int r) const { return read<float>(shifts_, r); }
  [[nodiscard]] TW_DEVICE float delta(int r) const { return read<float>(deltas_, r); }
  [[nodiscard]] TW_DEVICE std::uint64_t dropout_state(int r) const {
    return read<std::uint64_t>(states_, r);
  }

 private:
  using Scores = Accumulator<kStreamedTile>;

  // Neighbouring rows name the same chunk, which the compiler reads once.
  template <class T>
  TW_DEVICE static T read(const unsigned char* column, int r) {
    constexpr int kCount = sizeof(Chunk) / sizeof(T);
    const int row = Scores::first_column() + Scores::column_offset(r - r % kCount);
    return isa::load_shared<Vector<T, kCount>>(column + row * sizeof(T))[r % kCount];
  }

  unsigned char shifts_[kStreamedTile * sizeof(float)];
  unsigned char deltas_[kStreamedTile * sizeof(float)];
  unsigned char states_[kStreamedTile * sizeof(std::uint64_t)];
};

}  // namespace tw::hip
