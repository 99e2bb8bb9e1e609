#include "runtime/append.hpp"

#include <algorithm>
#include <array>
#include <tuple>

#include "plan/error.hpp"
#include "runtime/operands.hpp"

namespace tw {
namespace {

using enum DType;

// With this many, a token of eight heads of 128 gives each GPU thread two runs of k and two of v.
constexpr int kMostLanes = 64;

int run_length(const Append& append) { return Append::kRunBytes / bytes_of(append.type); }

Append::Transfer transfer_of(const Append& append, const Argument& tokens, const Argument& cache,
                             const Argument& scale) {
  if (scale.given() && append.type == kFloat8E4M3) {
    reject(scale.name(), " is given but ", tokens.name(),
           " is float8_e4m3 already; expected no scale");
  }
  const int size = tokens.extent(tokens.rank() - 1);
  if (size == 0) reject(tokens.name(), " has head size 0; expected at least 1");
  if (const auto columns = std::int64_t{append.kv_heads} * size; columns > kMaxLength)
    reject(tokens.name(), " has ", columns, " elements to a token; expected at most 2^29");

  const int run = run_length(append);
  const auto in_runs = [run](const View& view, DType type) {
    const auto address = reinterpret_cast<std::uintptr_t>(view.data);
    return view.column_stride == 1 && address / bytes_of(type) % run == 0 &&
           (view.batch_stride | view.row_stride | view.head_stride) % run == 0;
  };
  const View from = rows_view(tokens);
  const View to = rows_view(cache);
  return {from, to, read_scale(scale, cache, append.batch, append.kv_heads), size,
          in_runs(from, append.type) && in_runs(to, append.cache_type)};
}

// These two say where the tokens go.
Append by_lengths(const Argument& k, const Argument& k_cache, const Argument& kv_lengths,
                  const Argument& table, const Argument& starts, std::int64_t max_seqlen) {
  const Side tokens(k, starts, max_seqlen, "max_seqlen", "(B, S, Hk, D)", "(T, Hk, D)");
  kv_lengths.expect_type({kInt32});
  kv_lengths.expect_shape({tokens.batch}, "(B)");
  k_cache.expect_rank(4, cache_axes(table).first);
  Append append{.batch = tokens.batch,
                .longest = tokens.longest,
                .capacity = k_cache.extent(1),
                .packing = tokens.packing,
                .kv_lengths = kv_lengths.view({kBatch})};
  if (table.given())
    std::tie(append.paging, append.capacity) = read_pages(table, k_cache, append.batch);
  return append;
}

Append by_slots(const Argument& k, const Argument& k_cache, const Argument& slots,
                std::initializer_list<Argument> replaced) {
  for (const Argument& other : replaced) {
    if (other.given()) reject(other.name(), " is given with slot_mapping; expected only one");
  }
  k.expect_rank(3, "(T, Hk, D)");
  slots.expect_type({kInt32, kInt64});
  slots.expect_shape({k.extent(0)}, "(T)");
  k_cache.expect_rank(4, cache_axes(slots).first);
  return {.batch = 1,
          .packing = {.rows = k.extent(0)},
          .paging = {.page_size = k_cache.extent(1), .pages = k_cache.extent(0)},
          .slots = slots.view({kBatch}),
          .slot_type = slots.type()};
}

bool is_leading_columns(const tw_tensor& part, const tw_tensor& whole) {
  const int last = whole.rank - 1;
  if (part.data != whole.data || part.dtype != whole.dtype || part.rank != whole.rank) return false;
  if (last < 0 || last >= TW_MAX_RANK || part.shape[last] > whole.shape[last]) return false;
  return std::equal(part.shape, part.shape + last, whole.shape) &&
         std::equal(part.strides, part.strides + last + 1, whole.strides);
}

// In a latent cache, writing the keys writes the values.
tw_append_args without_latent_values(tw_append_args args) {
  if (is_leading_columns(args.v, args.k) && is_leading_columns(args.v_cache, args.k_cache) &&
      args.v.shape[args.v.rank - 1] == args.v_cache.shape[args.v_cache.rank - 1] &&
      args.v_scale.data == args.k_scale.data) {
    args.v = args.v_cache = args.v_scale = {};
  }
  return args;
}

void expect_values(const Argument& k, const Argument& v, const Argument& k_cache,
                   const Argument& v_cache, const char* cache_axes) {
  v.expect_type({k.type()});
  v_cache.expect_type({k_cache.type()});
  const bool is_packed = k.rank() == 3;
  v.expect_rank(k.rank(), is_packed ? "(T, Hk, Dv)" : "(B, S, Hk, Dv)");
  const int kv_heads = k.extent(k.rank() - 2);
  const int value_size = v.extent(v.rank() - 1);
  if (is_packed) {
    v.expect_shape({k.extent(0), kv_heads, value_size}, "(T, Hk, Dv)");
  } else {
    v.expect_shape({k.extent(0), k.extent(1), kv_heads, value_size}, "(B, S, Hk, Dv)");
  }
  v_cache.expect_shape({k_cache.extent(0), k_cache.extent(1), kv_heads, value_size}, cache_axes);
}

// Paged caches may be views of one pool, a few pages apart, since the caller chooses which pages
// are used. Only a page of keys and the same page of values must then be apart.
void expect_pages_apart(tw_tensor keys, tw_tensor values) {
  if (keys.strides[0] == values.strides[0])
    keys.shape[0] = values.shape[0] = smaller<std::int64_t>(keys.shape[0], 1);
  Argument("v_cache", values).expect_apart_from({"k_cache", keys});
}

}  // namespace

Append validate_append(const tw_append_args& given, const Device& device) {
  const tw_append_args args = without_latent_values(given);
  if (const std::uint64_t others = args.flags & ~std::uint64_t{TW_CHECK_LENGTHS})
    reject("flags has the bits 0x", std::hex, others, "; expected only TW_CHECK_LENGTHS");
  const std::array<Argument, 8> inputs{{{"k", args.k},
                                        {"v", args.v},
                                        {"kv_lengths", args.kv_lengths},
                                        {"page_table", args.page_table},
                                        {"cu_seqlens", args.cu_seqlens},
                                        {"k_scale", args.k_scale},
                                        {"v_scale", args.v_scale},
                                        {"slot_mapping", args.slot_mapping}}};
  const std::array<Argument, 2> outputs{{{"k_cache", args.k_cache}, {"v_cache", args.v_cache}}};
  const tw_device home{static_cast<std::int32_t>(device.type), device.index};
  for (const Argument& input : inputs) input.check_well_formed(home, true);
  for (const Argument& output : outputs) output.check_well_formed(home, true);
  const auto& [k, v, kv_lengths, table, starts, k_scale, v_scale, slots] = inputs;
  const auto& [k_cache, v_cache] = outputs;

  k.expect_type({kFloat16, kBFloat16, kFloat32, kFloat64, kFloat8E4M3});
  k_cache.expect_type({k.type(), kFloat8E4M3});

  if (slots.given() && args.max_seqlen != 0)
    reject("max_seqlen is ", args.max_seqlen, " with slot_mapping; expected 0");
  Append append = slots.given()
                      ? by_slots(k, k_cache, slots, {kv_lengths, table, starts})
                      : by_lengths(k, k_cache, kv_lengths, table, starts, args.max_seqlen);
  append.type = k.type();
  append.cache_type = k_cache.type();
  const int kv_heads = append.kv_heads = k.extent(k.rank() - 2);
  if (kv_heads == 0) reject("k has 0 heads; expected at least 1");

  const auto [k_axes, v_axes] = cache_axes(slots.given() ? slots : table);
  const int blocks = table.given() || slots.given() ? k_cache.extent(0) : append.batch;
  k_cache.expect_shape({blocks, k_cache.extent(1), kv_heads, k.extent(k.rank() - 1)}, k_axes);
  append.k = transfer_of(append, k, k_cache, k_scale);
  if (v.given() || v_cache.given() || v_scale.given()) {
    expect_values(k, v, k_cache, v_cache, v_axes);
    append.v = transfer_of(append, v, v_cache, v_scale);
  }
  if (device.type != DeviceType::kCpu)
    append.lanes = smaller(kv_heads * ceil_div(append.k.size, run_length(append)), kMostLanes);
  if (table.given() || slots.given()) {
    for (const Argument& cache : outputs) expect_no_overlap(inputs, {&cache, 1});
    expect_pages_apart(args.k_cache, args.v_cache);
  } else {
    expect_no_overlap(inputs, outputs);
  }
  return append;
}

}  // namespace tw
