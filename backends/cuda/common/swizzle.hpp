// How a tile of 16-bit elements lies in shared memory, on every NVIDIA backend.
//
// A tile is cut into panels 64 elements wide, so that a row is 128 bytes: all 32 banks. Within a
// panel, the 16-byte chunk c of row r is stored at position c ^ (r % 8). Eight chunks of a row and
// eight chunks of a column then both cover every bank once. It is also TMA's 128-byte swizzle.
#pragma once

#include <cstdint>

#include "core/portability.hpp"

namespace tw::cuda {

inline constexpr int kChunkBytes = 16;
inline constexpr int kChunkColumns = 8;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelChunks = kPanelRowBytes / kChunkBytes;

template <int kRowCount, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 8 == 0);

  TW_INLINE static constexpr std::uint32_t offset(int row, int chunk) {
    return chunk / kPanelChunks * kPanelBytes + row * kPanelRowBytes +
           ((chunk ^ row) % kPanelChunks) * kChunkBytes;
  }

  // offset(row + rows, chunk + chunks) from offset(row, chunk), so that a thread keeps one address
  // and the rest are constants. `rows` is a multiple of 8; `chunks` shares no bit with `chunk`.
  TW_INLINE static constexpr std::uint32_t step(std::uint32_t from, int rows, int chunks) {
    return (from ^ (chunks % kPanelChunks * kChunkBytes)) + rows * kPanelRowBytes +
           chunks / kPanelChunks * kPanelBytes;
  }

  // The address that a lane gives to ldmatrix or stmatrix for the 16x16 block at (row, 0), with
  // its quadrants in column-major order: that of an A operand, and of a transposed B.
  TW_INLINE static constexpr std::uint32_t column_major_block(int row, int lane) {
    return offset(row + lane % 16, lane / 16);
  }

  unsigned char bytes[kBytes];
};

}  // namespace tw::cuda
