#include "support/pages.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "support/attention.hpp"

namespace support {
namespace {

Array pool_for(const Array& dense, int pages, int page_size, Layout layout) {
  return {dense.type(),
          {pages, page_size, dense.shape()[2], dense.shape()[3]},
          layout == Layout::kShared ? Layout::kDense : layout};
}

void copy_key(Array& array, int batch, int row, const Array& source, int source_batch, int key) {
  for (int h = 0; h < array.shape()[2]; ++h)
    array.copy_row({batch, row, h, 0}, source, {source_batch, key, h, 0});
}

}  // namespace

void share_prefix(const Case& spec, Array& dense) {
  const int keys = std::min(spec.shared_pages * spec.page_size, spec.keys);
  const Array first = keys == 0 ? Array() : dense;
  for (int b = 1; b < spec.batch; ++b) {
    for (int key = 0; key < keys; ++key) copy_key(dense, b, key, first, 0, key);
  }
}

Pages paginate(const Case& spec, const Array& k, const Array& v) {
  if (spec.page_size == 0) return {};
  const int columns = spec.keys / spec.page_size;
  const int count = spec.batch * columns + 2;
  std::vector<int> order(count - 2);
  std::iota(order.begin(), order.end(), 1);
  if (spec.placement != 0) std::ranges::shuffle(order, std::mt19937_64(spec.placement));

  Pages pages{pool_for(k, count, spec.page_size, spec.layouts[1]),
              pool_for(v, count, spec.page_size, spec.layouts[2]),
              Array(TW_INT32, {spec.batch, columns},
                    spec.score_layout == Layout::kShared ? Layout::kDense : spec.score_layout)};
  for (int b = 0; b < spec.batch; ++b) {
    for (int column = 0; column < columns; ++column) {
      const int owner = column < spec.shared_pages ? 0 : b;
      const int page = order[owner * columns + column];
      bool in_use = false;
      for (int row = 0; row < spec.page_size; ++row) {
        const int key = column * spec.page_size + row;
        const bool seen = spec.in_use(b, key);
        in_use |= seen;
        if (b != owner && !seen) continue;
        copy_key(pages.k, page, row, k, b, key);
        copy_key(pages.v, page, row, v, b, key);
      }
      const std::array strays{-1, count, page, INT32_MAX, INT32_MIN};
      pages.table.set({0, 0, b, column}, in_use ? page : strays.at((b + column) % strays.size()));
    }
  }
  return pages;
}

}  // namespace support
