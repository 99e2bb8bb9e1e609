// Dropout bits, as a pure function of (seed, batch, head, row, key).
//
// Philox yields four words at a time, which ties the kept set to one register layout. Here a row
// has a well-mixed 64-bit state, and each key costs one wide multiply of its own. So every
// fragment layout, transposed or not, draws the same bits at the same price.
#pragma once

#include <cstdint>

#include "core/fragment.hpp"
#include "core/problem.hpp"

namespace tw {

// SplitMix64's output function.
TW_INLINE constexpr std::uint64_t mix_bits(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

TW_INLINE std::uint64_t dropout_head_state(const Dropout& dropout, int batch, int head) {
  const std::uint64_t seed = dropout.seed + (dropout.device_seed ? *dropout.device_seed : 0);
  return mix_bits(mix_bits(seed) +
                  (static_cast<std::uint64_t>(batch) << 32 | static_cast<std::uint64_t>(head)));
}

TW_INLINE constexpr std::uint64_t dropout_row_state(std::uint64_t head_state, int row) {
  return mix_bits(head_state + (static_cast<std::uint64_t>(row) + 1) * 0x9E3779B97F4A7C15U);
}

// A Weyl sequence along the keys, multiplied by a masked copy of itself; the two halves are XORed.
TW_INLINE constexpr std::uint32_t dropout_bits(std::uint64_t row_state, int key) {
  const std::uint32_t x =
      static_cast<std::uint32_t>(row_state) + static_cast<std::uint32_t>(key) * 0x9E3779B9U;
  const std::uint64_t product =
      std::uint64_t{x} * (x ^ static_cast<std::uint32_t>(row_state >> 32));
  return static_cast<std::uint32_t>(product) ^ static_cast<std::uint32_t>(product >> 32);
}

TW_INLINE constexpr bool is_kept(std::uint64_t row_state, int key, std::uint32_t threshold) {
  return dropout_bits(row_state, key) >= threshold;
}

// Multiplies the kept elements by `gain` and zeroes the others. state_of(r) is row r's state.
template <class Fragment, class StateOf>
TW_INLINE void drop_elements(Fragment& fragment, const Dropout& dropout, StateOf state_of,
                             int first_key, typename Fragment::Real gain = 1) {
  const std::uint32_t threshold = dropout.threshold;
  for_each_element(fragment, [&](auto& x, int r, int c) TW_LAMBDA {
    const int key = first_key + Fragment::column_offset(c);
    x = is_kept(state_of(r), key, threshold) ? x * gain : 0;
  });
}

// The states of a fragment's rows, which serve for all its key tiles.
template <class Weights>
class DropoutRows {
 public:
  DropoutRows() = default;

  TW_INLINE DropoutRows(const Dropout& dropout, TileCoord at) {
    const std::uint64_t head_state = dropout_head_state(dropout, at.batch, at.head);
    for_each_row<Weights>([&](int r) TW_LAMBDA {
      states_[r] = dropout_row_state(head_state, at.row + Weights::row_offset(r));
    });
  }

  // Zeroes the dropped weights. The gain on the others is applied once, to the output.
  TW_INLINE void drop(Weights& weights, const Dropout& dropout, int first_key) const {
    drop_elements(weights, dropout, [&](int r) TW_LAMBDA { return states_[r]; }, first_key);
  }

 private:
  PerRow<Weights, std::uint64_t> states_;
};

template <class Weights>
TW_INLINE void drop_weights(Weights& weights, const Dropout& dropout, TileCoord at) {
  DropoutRows<Weights>(dropout, at).drop(weights, dropout, at.key);
}

}  // namespace tw
