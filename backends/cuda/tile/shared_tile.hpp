// How a tile lies in shared memory, on every NVIDIA backend.
//
// A tile is cut into panels 128 bytes wide, so that a row of a panel covers all 32 banks. Within a
// panel, the 16-byte chunk c of row r is stored at position c ^ (r % 8). Eight chunks of a row and
// eight chunks of a column then both cover every bank once. This XOR swizzle is also TMA's.
#pragma once

#include <cstdint>

#include "core/portability.hpp"

namespace tw::cuda {

inline constexpr int kChunkBytes = 16;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelChunks = kPanelRowBytes / kChunkBytes;
inline constexpr int kStripRows = 16;  // A strip is the rows of one warp's MMA accumulator.

// Only tests and the optimisation ladder turn the swizzle off.
template <class ElementType, int kRowCount, int kColumnCount, bool kSwizzled = true>
struct alignas(1024) SharedTile {
  using Element = ElementType;
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kChunkColumns = kChunkBytes / sizeof(Element);
  static constexpr int kPanelColumns = kPanelRowBytes / sizeof(Element);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 8 == 0);

  TW_INLINE static constexpr std::uint32_t offset(int row, int chunk) {
    return chunk / kPanelChunks * kPanelBytes + row * kPanelRowBytes +
           ((kSwizzled ? chunk ^ row : chunk) % kPanelChunks) * kChunkBytes;
  }

  // offset(row + rows, chunk + chunks) from offset(row, chunk), so that a thread keeps one address
  // and the rest are constants. `rows` is a multiple of 8; `chunks` shares no bit with `chunk`.
  TW_INLINE static constexpr std::uint32_t step(std::uint32_t from, int rows, int chunks) {
    return (from ^ (chunks % kPanelChunks * kChunkBytes)) + rows * kPanelRowBytes +
           chunks / kPanelChunks * kPanelBytes;
  }

  // The address that a lane gives to ldmatrix or stmatrix for the 16x16 block at (row, column),
  // with its quadrants in column-major order: that of an A operand, and of a transposed B.
  TW_INLINE static constexpr std::uint32_t column_major_block(int row, int lane, int column = 0) {
    return offset(row + lane % 16, column / kChunkColumns + lane / 16);
  }

  // The same with the quadrants in row-major order: that of a B operand in K-major order.
  TW_INLINE static constexpr std::uint32_t row_major_block(int row, int lane) {
    return offset(row + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }

  unsigned char bytes[kBytes];
};

// A tile in two panels, each of which starts with half of its columns. A wgmma can then take either
// half as its N columns, though the half is narrower than a panel.
template <class Element, int kRowCount, int kColumnCount>
struct HalvedTile : SharedTile<Element, kRowCount, 2 * kPanelRowBytes / sizeof(Element)> {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kPanelColumns = kColumns / 2;

  TW_INLINE static constexpr std::uint32_t offset(int row, int chunk) {
    using Whole = typename HalvedTile::SharedTile;
    constexpr int kUsed = kPanelColumns / Whole::kChunkColumns;
    return Whole::offset(row, chunk / kUsed * kPanelChunks + chunk % kUsed);
  }
};

// A buffer, as a tile that fits in it.
template <class Tile, class Buffer>
TW_INLINE Tile& as_tile(Buffer& buffer) {
  static_assert(sizeof(Tile) <= sizeof(Buffer));
  return reinterpret_cast<Tile&>(buffer);
}

// A tile of 16-bit elements that warps exchange, kept in accumulator order: each 8x8 matrix is 128
// consecutive bytes, which is one pass over the banks both for a warp's store and for ldmatrix.
template <int kRows, int kColumns>
struct alignas(128) ExchangeTile {
  // Of the 16x16 block at (row, column).
  TW_INLINE static constexpr std::uint32_t block(int row, int column) {
    return (row / 16 * (kColumns / 16) + column / 16) * 512;
  }
  // From there: a lane's word of one of the four matrices, and the address that it gives ldmatrix.
  TW_INLINE static constexpr std::uint32_t word(int matrix, int lane) {
    return matrix * 128 + lane * 4;
  }
  TW_INLINE static constexpr std::uint32_t matrix_row(int lane) { return lane * kChunkBytes; }
  // For the transposed block, in which the two matrices off the diagonal change places. Exchanging
  // their registers instead would cost four moves for each MMA.
  TW_INLINE static constexpr std::uint32_t transposed_matrix_row(int lane) {
    return matrix_row(lane % 8 + lane / 16 * 8 + lane / 8 % 2 * 16);
  }

  unsigned char bytes[kRows * kColumns * 2];
};

// How a block's threads share the filling of a tile, 16 bytes at a time. Eight threads take one
// row of a panel, which is one line of global memory and one pass over the banks.
template <class Tile, int kThreads>
struct CopyPattern {
  static constexpr int kLines = kThreads / kPanelChunks;
  static constexpr int kRowsPerPass = smaller(kLines, Tile::kRows);
  static constexpr int kPanelsPerPass = kLines / kRowsPerPass;
  static constexpr int kAcross = Tile::kPanels / kPanelsPerPass;
  static constexpr int kMoves = Tile::kRows / kRowsPerPass * kAcross;  // For each thread.
  static_assert(kMoves * kThreads * kChunkBytes == Tile::kBytes);

  TW_INLINE static constexpr int first_row(int thread) {
    return thread / kPanelChunks % kRowsPerPass;
  }
  TW_INLINE static constexpr int first_chunk(int thread) {
    return thread / kPanelChunks / kRowsPerPass * kPanelChunks + thread % kPanelChunks;
  }

  // How far a move lies from the thread's first.
  TW_INLINE static constexpr int rows(int move) { return move / kAcross * kRowsPerPass; }
  TW_INLINE static constexpr int chunks(int move) {
    return move % kAcross * kPanelsPerPass * kPanelChunks;
  }

  TW_INLINE static constexpr std::uint32_t offset(int thread, int move) {
    return Tile::step(Tile::offset(first_row(thread), first_chunk(thread)), rows(move),
                      chunks(move));
  }
};

}  // namespace tw::cuda
