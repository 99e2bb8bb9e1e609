#include "runtime/lengths.hpp"

#include <array>
#include <cstdlib>
#include <list>
#include <vector>

#include "core/tasks/append.hpp"
#include "plan/error.hpp"

namespace tw {
namespace {

using Values = std::vector<int>;

// Makes a device's int32 tensors readable on the host, for as long as it lives.
class HostCopies {
 public:
  explicit HostCopies(const LaunchContext& context) : context_(context) {}

  void redirect(View& view, int rows, int columns = 1) {
    if (!view || context_.device.type == DeviceType::kCpu) return;
    Values& values = copies_.emplace_back(larger<std::size_t>(std::int64_t{rows} * columns, 1));
    const View copy{.data = values.data(), .batch_stride = columns, .column_stride = 1};
    if (rows != 0 && columns != 0) fetch(view, copy, {0, rows}, {0, columns});
    view = copy;
  }

  void redirect(Paging& paging, int batch, int capacity) {
    redirect(paging.table, batch, capacity / paging.page_size);
  }

 private:
  // Each copy waits for the stream, so one takes the gaps between entries too, up to this many.
  static constexpr std::int64_t kMostGaps = 1 << 22;

  // NOLINTNEXTLINE(misc-no-recursion): each level halves an axis.
  void fetch(const View& view, const View& copy, Interval rows, Interval columns) const {
    const std::int64_t down = view.batch_stride * (rows.size() - 1);
    const std::int64_t across = view.column_stride * (columns.size() - 1);
    const std::int64_t span = std::abs(down) + std::abs(across) + 1;
    if (span > std::int64_t{rows.size()} * columns.size() + kMostGaps) {
      Interval& axis = std::abs(down) > std::abs(across) ? rows : columns;
      const int middle = axis.begin + axis.size() / 2;
      for (const Interval half : {Interval{axis.begin, middle}, Interval{middle, axis.end}}) {
        axis = half;
        fetch(view, copy, rows, columns);
      }
      return;
    }
    const auto entry = [&](int row, int column) {
      return view.at<const int>(row) + column * view.column_stride;
    };
    const int* lowest =
        entry(down < 0 ? rows.end - 1 : rows.begin, across < 0 ? columns.end - 1 : columns.begin);
    Values stretch(span);
    context_.platform.read(context_.device, context_.stream, lowest, stretch.data(),
                           span * sizeof(int));
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int column = columns.begin; column < columns.end; ++column)
        copy.at<int>(row)[column] = stretch[entry(row, column) - lowest];
    }
  }

  const LaunchContext& context_;
  std::list<Values> copies_;
};

// The rest read views on the host.

int entry_within(const char* name, const View& view, int index, int least, int most) {
  const int value = *view.at<const int>(index);
  if (value < least || value > most)
    reject(name, "[", index, "] is ", value, "; expected ", least, " to ", most);
  return value;
}

void check_offsets(const char* name, const char* max_name, const Packing& packing, int batch,
                   int longest) {
  if (!packing.starts) return;
  int begin = entry_within(name, packing.starts, 0, 0, packing.rows);
  for (int b = 0; b < batch; ++b) {
    const int end = entry_within(name, packing.starts, b + 1, begin, packing.rows);
    if (end - begin > longest) {
      reject(name, " gives sequence ", b, " ", end - begin, " rows; expected at most ", max_name,
             " = ", longest);
    }
    begin = end;
  }
}

void check_pages(const Paging& paging, int batch, Interval keys) {
  if (!paging.table || keys.empty()) return;
  for (int index = keys.begin / paging.page_size; index * paging.page_size < keys.end; ++index) {
    if (const int page = listed_page(paging, batch, index); page < 0 || page >= paging.pages) {
      reject("page_table[", batch, "][", index, "] is ", page, "; expected 0 to ",
             paging.pages - 1);
    }
  }
}

void check_indices(const Problem& problem, int batch, const Sequence& sequence,
                   const LaunchContext& context) {
  const auto& [indices, slots, is_given] = problem.top_k;
  const int length =
      smaller(entry_or(problem.kv_lengths, batch, kMaxLength), sequence.key_rows.size());
  for (int head = 0; is_given && head < (indices.head_stride == 0 ? 1 : problem.kv_heads); ++head) {
    HostCopies copies(context);
    View lists{.data = indices.at<int>(batch, head, sequence.query_rows.begin),
               .batch_stride = indices.row_stride,
               .column_stride = indices.column_stride};
    copies.redirect(lists, sequence.queries, slots);
    for (int token = 0; token < sequence.queries; ++token) {
      for (int slot = 0; slot < slots; ++slot) {
        if (const int key = lists.at<const int>(token)[slot * lists.column_stride];
            key < -1 || key >= length) {
          reject("indices has ", key, " at sequence ", batch, ", token ", token, ", slot ", slot,
                 "; expected -1 to ", length - 1);
        }
      }
    }
  }
}

void check_slots(Append& append, HostCopies& copies) {
  // As a table of int32, each slot is a row of one or two words.
  const int words = bytes_of(append.slot_type) / static_cast<int>(sizeof(int));
  View table{.data = append.slots.data,
             .batch_stride = append.slots.batch_stride * words,
             .column_stride = 1};
  copies.redirect(table, append.packing.rows, words);
  for (int token = 0; token < append.packing.rows; ++token) {
    const int* first = table.at<const int>(token);
    std::int64_t slot = *first;
    if (words == 2)
      slot = tw::bit_cast<std::int64_t>(std::array{first[0], first[table.column_stride]});
    if (slot >= append.slot_count()) {
      reject("slot_mapping[", token, "] is ", slot, "; expected less than ", append.slot_count());
    }
  }
}

}  // namespace

void check_lengths(const Problem& problem, const LaunchContext& context) {
  Problem host = problem;
  HostCopies copies(context);
  for (Packing* packing : {&host.packed_queries, &host.packed_keys})
    copies.redirect(packing->starts, host.batch + 1);
  for (View* view : {&host.q_offsets, &host.q_lengths, &host.kv_starts, &host.kv_lengths})
    copies.redirect(*view, host.batch);
  copies.redirect(host.paging, host.batch, host.keys);

  check_offsets("cu_seqlens_q", "max_seqlen_q", host.packed_queries, host.batch, host.queries);
  check_offsets("cu_seqlens_k", "max_seqlen_k", host.packed_keys, host.batch, host.keys);
  for (int b = 0; b < host.batch; ++b) {
    const auto up_to = [b](const char* name, const View& view, int most) {
      return view ? entry_within(name, view, b, 0, most) : most;
    };
    const Sequence sequence = Sequence::of(host, b);
    up_to("q_lengths", host.q_lengths, sequence.query_rows.size());
    up_to("kv_starts", host.kv_starts,
          up_to("kv_lengths", host.kv_lengths, sequence.key_rows.size()));
    check_pages(host.paging, b, sequence.keys);
    check_indices(host, b, sequence, context);
  }
}

void check_lengths(const Append& append, const LaunchContext& context) {
  Append host = append;
  HostCopies copies(context);
  if (host.slot_type != DType::kAbsent) return check_slots(host, copies);
  copies.redirect(host.packing.starts, host.batch + 1);
  copies.redirect(host.kv_lengths, host.batch);
  copies.redirect(host.paging, host.batch, host.capacity);

  check_offsets("cu_seqlens", "max_seqlen", host.packing, host.batch, host.longest);
  for (int b = 0; b < host.batch; ++b) {
    const int tokens = rows_owned(host.packing, b, host.longest).size();
    if (tokens > host.capacity) {
      reject("k gives sequence ", b, " ", tokens, " tokens; expected at most the cache's ",
             host.capacity);
    }
    const int length = entry_within("kv_lengths", host.kv_lengths, b, tokens, host.capacity);
    check_pages(host.paging, b, {length - tokens, length});
  }
}

}  // namespace tw
