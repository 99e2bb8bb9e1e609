// The forward kernel's tiles of K and V, on their way to LDS from consecutive rows or from pages.
//
// A page may be as short as one key, so a thread looks up each of its rows. It does so once for K
// and V, half an iteration before it needs the answers.
#pragma once

#include "core/cache.hpp"
#include "hip/job.cuh"
#include "hip/tile_loader.cuh"

namespace tw::hip {

template <class Config>
class KeyStream {
 public:
  using Loader = TileLoader<typename Config::Element, Config::kKeyTile, Config::kHeadSize>;

  TW_DEVICE KeyStream(const ForwardArguments& arguments, const Job<Config::kModified>& job,
                      Interval keys, StreamedTile first)
      : arguments_(arguments),
        paged_(Config::kModified && arguments.problem.is_paged()),
        batch_(job.batch),
        tile_(first),
        k(loader(arguments.problem.k, job, keys, arguments.problem.head_size)),
        v(loader(arguments.problem.v, job, keys, arguments.problem.value_size)) {
    look_up();
  }

  TW_DEVICE void fetch_k() { fetch(k, &Problem::k); }

  TW_DEVICE void fetch_v(StreamedTile next) {
    fetch(v, &Problem::v);
    tile_ = next;
    look_up();
  }

 private:
  static constexpr int kRows = Loader::kPatchRows;

  // The pages' offsets count from the first row of the first page.
  [[nodiscard]] TW_DEVICE Loader loader(const View& view, const Job<Config::kModified>& job,
                                        Interval keys, int columns) const {
    if constexpr (Config::kModified) keys = {0, Config::kKeyTile};
    return paged_
               ? Loader(view, 0, job.kv_head, keys, columns)
               : Loader(view, job.batch, job.kv_head, keys + job.sequence.key_rows.begin, columns);
  }

  // Rows past the end take the last key's page, so no other entry of the table is read.
  TW_DEVICE void look_up() {
    if (!paged_ || tile_.live.empty()) return;
    const int end = tile_.first + tile_.live.end;
    const Paging& paging = arguments_.problem.paging;
    const int key = smaller(tile_.first + Loader::row(), end - 1);
    auto index = static_cast<int>(static_cast<unsigned>(key) / paging.page_size);
    row_in_page_ = key - index * paging.page_size;
    for_each_row(paging, [&](int r, int row) TW_LAMBDA {
      index += r > 0 && row == 0 && key + r < end ? 1 : 0;
      pages_[r] = listed_page(paging, batch_, index);
    });
  }

  TW_DEVICE void fetch(Loader& from, View Problem::* tensor) {
    if constexpr (!Config::kModified) return from.fetch();
    if (!paged_) return from.fetch(tile_.live, tile_.first);
    const Problem& problem = isa::reread(arguments_).problem;
    const View& view = problem.*tensor;
    std::int64_t offsets[kRows];
    for_each_row(problem.paging, [&](int r, int row) TW_LAMBDA {
      // Clamped only here, because that waits for the look-up.
      const int page = clamped(pages_[r], 0, problem.paging.pages - 1);
      offsets[r] = page * view.batch_stride + (row - Loader::row()) * view.row_stride;
    });
    from.fetch(tile_.live, offsets);
  }

  // Calls visit(r, row) with where each of the thread's rows lies in its page.
  template <class Visit>
  TW_DEVICE void for_each_row(const Paging& paging, Visit visit) const {
    int row = row_in_page_;
    TW_UNROLL
    for (int r = 0; r < kRows; ++r) {
      visit(r, row);
      row = row + 1 == paging.page_size ? 0 : row + 1;
    }
  }

  const ForwardArguments& arguments_;
  bool paged_;
  int batch_;
  StreamedTile tile_;  // The next that is fetched.
  int pages_[kRows]{};
  int row_in_page_ = 0;

 public:
  Loader k;
  Loader v;
};

}  // namespace tw::hip
