// Which keys a query sees. Each sees one interval, and both its ends rise with the row, so the
// tiles to visit and the tiles that need no mask follow from a block's first and last row.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace tw {

// [begin, end). Empty whenever end <= begin.
struct Interval {
  int begin = 0;
  int end = 0;

  [[nodiscard]] TW_INLINE constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] TW_INLINE constexpr int size() const { return larger(end - begin, 0); }
  [[nodiscard]] TW_INLINE constexpr Interval within(Interval other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }
};

struct Sequence {
  int queries = 0;  // Rows from here on are empty.
  Interval keys;    // The keys that at least one row sees. No other may affect a result.
  Interval window;  // What row 0 would see of an endless sequence. Row i sees this plus i.
  int q_offset = 0;

  // Lengths on a device cannot be checked by the host, so they are clamped here.
  TW_INLINE static Sequence of(const Problem& problem, int batch) {
    const auto read = [batch](const View& view, int otherwise)
                          TW_LAMBDA { return view ? *view.at<const int>(batch) : otherwise; };
    const int queries = clamped(read(problem.q_lengths, problem.queries), 0, problem.queries);
    const int key_end = clamped(read(problem.kv_lengths, problem.keys), 0, problem.keys);
    const int key_begin = clamped(read(problem.kv_starts, 0), 0, key_end);
    const int q_offset =
        read(problem.q_offsets, problem.has_q_offset ? problem.q_offset : key_end - queries);
    const auto edge = [](std::int64_t key) TW_LAMBDA {
      return static_cast<int>(clamped<std::int64_t>(key, -kMaxLength, kMaxLength));
    };
    Sequence sequence{
        queries,
        {key_begin, key_end},
        {edge(q_offset - problem.window_left), edge(q_offset + problem.window_right + 1)},
        q_offset};
    sequence.keys = sequence.keys_seen_by_any({0, queries});
    return sequence;
  }

  // For a row in use. Kernels let the other rows compute anything, and discard it.
  [[nodiscard]] TW_INLINE Interval keys_seen_by(int row) const {
    return keys.within({window.begin + row, window.end + row});
  }

  // Who sees what, counted from another row and key.
  [[nodiscard]] TW_INLINE Sequence from(int row, int key) const {
    return {queries - row,
            {keys.begin - key, keys.end - key},
            {window.begin + (row - key), window.end + (row - key)}};
  }

  // The keys that a block of rows must visit.
  [[nodiscard]] TW_INLINE Interval keys_seen_by_any(Interval rows) const {
    rows.end = smaller(rows.end, queries);
    if (rows.empty()) return {};
    return {keys_seen_by(rows.begin).begin, keys_seen_by(rows.end - 1).end};
  }

  // The keys for which it needs no mask. Each end holds by itself, even if they cross.
  [[nodiscard]] TW_INLINE Interval keys_seen_by_all(Interval rows) const {
    return {keys_seen_by(smaller(rows.end, queries) - 1).begin, keys_seen_by(rows.begin).end};
  }
};

}  // namespace tw
