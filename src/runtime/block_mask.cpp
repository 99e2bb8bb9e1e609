#include "runtime/block_mask.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/tasks/build_mask.hpp"
#include "core/tasks/count_mask.hpp"
#include "plan/error.hpp"
#include "runtime/tensor.hpp"

namespace tw {
namespace {

using enum DType;

int number_within(const char* name, std::int64_t value, int least, int most = kMaxLength) {
  if (value < least || value > most)
    reject(name, " is ", value, "; expected ", least, " to ", most);
  return static_cast<int>(value);
}

tw_device home_of(const Device& device) {
  return {static_cast<std::int32_t>(device.type), device.index};
}

CellMap::Shape shape_of(const Argument& buffer, int queries, int keys) {
  buffer.expect_type({kInt32});
  buffer.expect_rank(3, "(B, H, N)");
  return {buffer.extent(0), buffer.extent(1), queries, keys};
}

// The capacity is whatever the buffer has room for. A mask of no sequences or heads is no mask.
CellMap map_of(const Argument& buffer, CellMap::Shape shape) {
  const double masks = 1.0 * shape.batch * shape.heads;
  if (masks == 0) return {};
  const std::int64_t n = buffer.extent(2);
  const double words = masks * static_cast<double>(n);
  if (words < shape.fixed_words()) {
    reject("block_mask has N = ", n, "; expected at least ",
           block_mask_size(shape.queries, shape.keys, 1), " for ", shape.queries, " queries and ",
           shape.keys, " keys");
  }
  if (words > CellMap::kMostWords)
    reject("block_mask has ", masks, " x ", n, " elements; expected at most 2^30");
  const View view = buffer.view({kBatch, kHead, kColumn});
  if (view.column_stride != 1 || (shape.heads > 1 && view.head_stride != n) ||
      (shape.batch > 1 && view.batch_stride != n * shape.heads)) {
    reject("block_mask has gaps or repeats; expected a contiguous buffer");
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % 8 != 0)
    reject("block_mask starts 4 bytes past an 8-byte boundary; expected 0");
  CellMap map(shape, static_cast<int>((words - shape.fixed_words()) / CellMap::kPatternWords));
  map.place_at(view.data);
  return map;
}

CellMap::Shape shape_of(const tw_block_mask_args& args, const Device& device) {
  const Argument buffer{"block_mask", args.block_mask};
  buffer.check_well_formed(home_of(device), true);
  return shape_of(buffer, number_within("queries", args.queries, 0),
                  number_within("keys", args.keys, 0));
}

class SourceReader {
 public:
  SourceReader(const tw_block_mask_args& args, CellMap::Shape shape)
      : args_(args), batch_(shape.batch), heads_(shape.heads) {
    const int first = number_within("first_row", args.first_row, 0, shape.queries);
    rows_ = number_within("row_count", args.row_count, 0, shape.queries - first);
    if (rows_ == 0) rows_ = shape.queries - first;
    if (first % kCellSide != 0) reject("first_row is ", first, "; expected a multiple of 64");
    if (rows_ % kCellSide != 0 && first + rows_ != shape.queries)
      reject("row_count is ", rows_, "; expected a multiple of 64, or all the remaining rows");
    source_.rows = {first, first + rows_};
    source_.keys = shape.keys;
  }

  MaskSource read() && {
    const bool has_segments = q_segments_.given() || kv_segments_.given();
    const bool has_intervals = starts_.given() || ends_.given();
    const bool has_blocks = blocks_.given() || args_.block_rows != 0 || args_.block_keys != 0;
    const auto sources = std::ranges::count(
        std::array{has_segments, has_intervals, has_blocks || mask_.given()}, true);
    if (sources != 1) {
      reject(sources, " sources are given; expected one of mask, q_segments with kv_segments, ",
             "starts with ends, and blocks");
    }
    if (has_segments) {
      read_segments();
    } else if (has_intervals) {
      read_intervals();
    } else if (has_blocks) {
      read_blocks();
    } else {
      source_.booleans = by_row(mask_, kBool, rows_, source_.keys, "(B, H, Sq, Sk)");
    }
    return source_;
  }

  [[nodiscard]] std::array<Argument, 6> tensors() const {
    return {mask_, q_segments_, kv_segments_, starts_, ends_, blocks_};
  }

 private:
  static int last_extent(const Argument& argument) {
    return argument.rank() == 0 ? 1 : argument.extent(argument.rank() - 1);
  }

  View by_row(const Argument& argument, DType type, int rows, int columns, const char* axes) const {
    argument.expect_type({type});
    argument.expect_broadcast_to({batch_, heads_, rows, columns}, axes);
    return argument.view({kBatch, kHead, kRow, kColumn});
  }

  void read_segments() {
    const auto ids = [&](const Argument& argument, int tokens, const char* axes) {
      argument.expect_type({kInt32});
      argument.expect_broadcast_to({batch_, tokens}, axes);
      return argument.view({kBatch, kRow});
    };
    source_.kind = MaskSource::kSegments;
    source_.q_segments = ids(q_segments_, rows_, "(B, Sq)");
    source_.kv_segments = ids(kv_segments_, source_.keys, "(B, Sk)");
  }

  void read_intervals() {
    source_.kind = MaskSource::kIntervals;
    source_.list_length = last_extent(starts_) == 1 ? last_extent(ends_) : last_extent(starts_);
    source_.starts = by_row(starts_, kInt32, rows_, source_.list_length, "(B, H, Sq, n)");
    source_.ends = by_row(ends_, kInt32, rows_, source_.list_length, "(B, H, Sq, n)");
  }

  void read_blocks() {
    source_.kind = MaskSource::kBlocks;
    source_.block_rows = number_within("block_rows", args_.block_rows, 1);
    source_.block_keys = number_within("block_keys", args_.block_keys, 1);
    if (source_.rows.begin % source_.block_rows != 0)
      reject("first_row is ", source_.rows.begin, "; expected a multiple of block_rows");
    source_.list_length = last_extent(blocks_);
    source_.blocks = by_row(blocks_, kInt32, ceil_div(rows_, source_.block_rows),
                            source_.list_length, "(B, H, ceil(Sq / block_rows), n)");
    if (!mask_.given()) return;
    source_.partial_blocks = last_extent(mask_) / source_.block_keys;
    if (last_extent(mask_) % source_.block_keys != 0 ||
        source_.partial_blocks > source_.list_length) {
      reject("mask has ", last_extent(mask_), " columns; expected block_keys for each of up to ",
             source_.list_length, " blocks");
    }
    source_.booleans =
        by_row(mask_, kBool, rows_, last_extent(mask_), "(B, H, Sq, m x block_keys)");
  }

  const tw_block_mask_args& args_;
  const Argument mask_{"mask", args_.mask};
  const Argument q_segments_{"q_segments", args_.q_segments};
  const Argument kv_segments_{"kv_segments", args_.kv_segments};
  const Argument starts_{"starts", args_.starts};
  const Argument ends_{"ends", args_.ends};
  const Argument blocks_{"blocks", args_.blocks};
  int batch_;
  int heads_;
  int rows_ = 0;
  MaskSource source_;
};

void read_tree_mask(const Argument& tree, Problem& problem) {
  if (tree.rank() != 2) tree.expect_rank(3, "(T, T) or (B, T, T)");
  const int tokens = larger(tree.extent(tree.rank() - 1), problem.queries);
  if (tree.rank() == 2) {
    tree.expect_shape({tokens, tokens}, "(T, T)");
  } else {
    tree.expect_shape({tree.extent(0) == 1 ? 1 : problem.batch, tokens, tokens}, "(B, T, T)");
  }
  problem.tree_mask = tree.view({kBatch, kRow, kColumn});
}

}  // namespace

std::int64_t block_mask_size(std::int64_t queries, std::int64_t keys, std::int64_t capacity) {
  const CellMap::Shape shape{1, 1, number_within("queries", queries, 0),
                             number_within("keys", keys, 0)};
  if (number_within("capacity", capacity, 0) == 0) capacity = (queries + keys) / 16 + 16;
  return std::llround(shape.fixed_words()) + capacity * CellMap::kPatternWords;
}

void read_block_masks(const tw_attention_args& args, Problem& problem) {
  if (const Argument tree{"tree_mask", args.tree_mask}; tree.given()) read_tree_mask(tree, problem);
  const Argument buffer{"block_mask", args.block_mask};
  if (!buffer.given()) {
    if (args.block_mask_queries != 0 || args.block_mask_keys != 0)
      reject("block_mask_queries or block_mask_keys is given, but block_mask is absent");
    return;
  }
  const CellMap::Shape shape =
      shape_of(buffer, number_within("block_mask_queries", args.block_mask_queries, 0),
               number_within("block_mask_keys", args.block_mask_keys, 0));
  const bool rows_fit = problem.packed_queries.starts ? shape.queries >= problem.queries
                                                      : shape.queries == problem.queries;
  const bool keys_fit =
      problem.packed_keys.starts || problem.is_paged() || shape.keys == problem.keys;
  if (!rows_fit || !keys_fit || (shape.batch != 1 && shape.batch != problem.batch) ||
      (shape.heads != 1 && shape.heads != problem.heads)) {
    reject("block_mask is for (", shape.batch, ", ", shape.heads, ", ", shape.queries, ", ",
           shape.keys, "); expected (B or 1, H or 1, Sq, Sk) = (", problem.batch, ", ",
           problem.heads, ", ", problem.queries, ", ", problem.keys, ")");
  }
  problem.cells = map_of(buffer, shape);
}

MaskBuild validate_mask_build(const tw_block_mask_args& args, const Device& device) {
  if ((args.flags & ~std::uint64_t{TW_CHECK_LENGTHS}) != 0)
    reject("flags is 0x", std::hex, args.flags, "; expected 0 or TW_CHECK_LENGTHS");
  const CellMap::Shape shape = shape_of(args, device);
  const std::array outputs{Argument{"block_mask", args.block_mask}};
  SourceReader reader(args, shape);
  const auto inputs = reader.tensors();
  for (const Argument& input : inputs) input.check_well_formed(home_of(device), true);
  const MaskBuild build{map_of(outputs[0], shape), std::move(reader).read()};
  expect_no_overlap(inputs, outputs);
  return build;
}

MaskCount validate_mask_count(const tw_block_mask_args& args, std::int64_t part_rows,
                              std::int64_t part_keys, const tw_tensor& counts,
                              const Device& device) {
  const CellMap::Shape shape = shape_of(args, device);
  const std::array inputs{Argument{"block_mask", args.block_mask}};
  const std::array outputs{Argument{"counts", counts}};
  outputs[0].check_well_formed(home_of(device), true);
  MaskCount count{map_of(inputs[0], shape), shape.queries, shape.keys,
                  number_within("part_rows", part_rows, 1),
                  number_within("part_keys", part_keys, 1)};
  outputs[0].expect_type({kInt64});
  outputs[0].expect_shape({shape.batch, shape.heads, count.down(), count.across()},
                          "(B, H, ceil(queries / part_rows), ceil(keys / part_keys))");
  expect_no_overlap(inputs, outputs);
  count.counts = outputs[0].view({kBatch, kHead, kRow, kColumn});
  return count;
}

void check_capacity(const CellMap& map, const LaunchContext& context) {
  if (!map) return;
  CellMap::Header header{};
  context.platform.read(context.device, context.stream, &map.header(), &header, sizeof header);
  if (header.patterns <= map.capacity()) return;
  throw Fault(Failure::kWorkspaceTooSmall,
              text("block_mask has over ", map.capacity(), " distinct patterns, which is all that ",
                   "its buffer holds; build it with a larger capacity"));
}

}  // namespace tw
