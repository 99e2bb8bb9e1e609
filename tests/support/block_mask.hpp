// Random block masks, as booleans for the oracle and as the library builds them.
#pragma once

#include "support/array.hpp"

namespace support {

inline constexpr int kCell = 64;

// Booleans of (B, H, Sq, Sk). A cell is empty, full, a triangle or noise, and some rows and columns
// of cells are wholly empty. The others are seen with a probability of `density`.
Array random_block_pattern(const Shape& shape, double density, std::uint64_t seed);

// Whether no row of these heads sees any key of the cell column that holds `key`.
bool is_dead_key(const Array& pattern, int batch, int first_head, int heads, int key);

// A buffer with room for every cell to have its own pattern, unless a capacity is given.
Array block_mask_buffer(const Index& shape, std::int64_t capacity = 0);

}  // namespace support
