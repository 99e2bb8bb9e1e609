#include "support/block_mask.hpp"

#include <algorithm>
#include <random>

namespace support {
namespace {

std::int64_t cells_in(std::int64_t length) { return (length + kCell - 1) / kCell; }

}  // namespace

Array random_block_pattern(const Shape& shape, double density, std::uint64_t seed) {
  enum Kind : std::uint8_t { kEmpty, kFull, kTriangle, kNoise };
  std::mt19937_64 random(seed);
  const auto happens = [&](double chance) { return std::bernoulli_distribution(chance)(random); };
  Array pattern(TW_BOOL, shape);
  const Index extents = pattern.shape();
  Array kinds(TW_INT32, {extents[0], extents[1], cells_in(extents[2]), cells_in(extents[3])});
  Array dead_rows(TW_BOOL, {extents[0], 1, cells_in(extents[2]), 1});
  Array dead_columns(TW_BOOL, {extents[0], 1, 1, cells_in(extents[3])});
  for (Array* dead : {&dead_rows, &dead_columns})
    dead->generate([&](const Index&) { return happens((1 - density) / 3); });
  kinds.generate([&](const Index& i) {
    if (dead_rows.get(i) != 0 || dead_columns.get(i) != 0 || !happens(density)) return kEmpty;
    if (happens(0.5)) return kFull;
    return happens(0.5) ? kTriangle : kNoise;
  });
  pattern.generate([&](const Index& i) {
    switch (static_cast<Kind>(kinds.get({i[0], i[1], i[2] / kCell, i[3] / kCell}))) {
      case kEmpty: return false;
      case kFull: return true;
      case kTriangle: return i[3] % kCell < i[2] % kCell;
      default: return i[2] % 7 != 0 && random() % 3 == 0;
    }
  });
  return pattern;
}

bool is_dead_key(const Array& pattern, int batch, int first_head, int heads, int key) {
  const Index& extents = pattern.shape();
  const int first = key / kCell * kCell;
  for (int head = first_head; head < first_head + (extents[1] == 1 ? 1 : heads); ++head) {
    for (int row = 0; row < extents[2]; ++row) {
      for (int j = first; j < std::min<std::int64_t>(first + kCell, extents[3]); ++j) {
        if (pattern.get({batch, head, row, j}) != 0) return false;
      }
    }
  }
  return true;
}

Array block_mask_buffer(const Index& shape, std::int64_t capacity) {
  if (capacity == 0) capacity = cells_in(shape[2]) * cells_in(shape[3]);
  return {TW_INT32, {shape[0], shape[1], tilewise::BlockMask::size(shape[2], shape[3], capacity)}};
}

}  // namespace support
