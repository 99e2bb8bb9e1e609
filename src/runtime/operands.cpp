#include "runtime/operands.hpp"

#include <tuple>

#include "plan/error.hpp"

namespace tw {
namespace {

using enum DType;

void read_shapes(const tw_attention_args& args, Problem& problem) {
  const Argument q{"q", args.q};
  const Argument k{"k", args.k};
  const Argument v{"v", args.v};
  const Argument out{"out", args.out};
  const Argument lse{"lse", args.lse};

  q.expect_type({kFloat16, kBFloat16, kFloat32, kFloat64, kFloat8E4M3});
  if (bytes_of(q.type()) != 2 || k.type() != kFloat8E4M3) k.expect_type({q.type()});
  v.expect_type({k.type()});
  out.expect_type({q.type() == kFloat8E4M3 ? kBFloat16 : q.type(), kFloat32});
  const bool paged = args.page_table.dtype != TW_ABSENT;
  if (paged && args.cu_seqlens_k.dtype != TW_ABSENT) {
    reject("cu_seqlens_k and page_table are both given; expected at most one");
  }
  const auto [k_axes, v_axes] = cache_axes({"page_table", args.page_table});
  const Side queries(q, {"cu_seqlens_q", args.cu_seqlens_q}, args.max_seqlen_q, "max_seqlen_q",
                     "(B, Sq, H, D)", "(Tq, H, D)");
  Side keys(k, {"cu_seqlens_k", args.cu_seqlens_k}, args.max_seqlen_k, "max_seqlen_k", k_axes,
            "(Tk, Hk, D)");
  if (keys.packing.starts)
    Argument("cu_seqlens_k", args.cu_seqlens_k).expect_shape({queries.batch + 1}, "(B + 1)");
  problem.batch = queries.batch;
  if (!paged) keys.batch = queries.batch;
  v.expect_rank(k.rank(), keys.packing.starts ? "(Tk, Hk, Dv)" : v_axes);

  const int heads = problem.heads = q.extent(q.rank() - 2);
  const int head_size = problem.head_size = q.extent(q.rank() - 1);
  const int kv_heads = problem.kv_heads = k.extent(k.rank() - 2);
  const int value_size = problem.value_size = v.extent(v.rank() - 1);
  if (heads == 0) reject("q has 0 heads; expected at least 1");
  if (head_size == 0) reject("q has head size 0; expected at least 1");
  if (value_size == 0) reject("v has head size 0; expected at least 1");
  if (kv_heads == 0 || heads % kv_heads != 0) {
    reject("k has ", kv_heads, " heads; expected a divisor of q's ", heads);
  }
  keys.expect_rows(k, kv_heads, head_size, k_axes, "(Tk, Hk, D)");
  keys.expect_rows(v, kv_heads, value_size, v_axes, "(Tk, Hk, Dv)");
  queries.expect_rows(out, heads, value_size, "(B, Sq, H, Dv)", "(Tq, H, Dv)");
  if (lse.given() || problem.pass == Pass::kBackward) {
    lse.expect_type({q.type() == kFloat64 ? kFloat64 : kFloat32});
    if (queries.packing.starts) {
      lse.expect_shape({heads, queries.packing.rows}, "(H, Tq)");
    } else {
      lse.expect_shape({problem.batch, heads, queries.longest}, "(B, H, Sq)");
    }
  }

  problem.queries = queries.longest;
  // The host cannot check max_seqlen_k, and keys beyond a wrong one must not be dropped.
  problem.keys = keys.packing.rows;
  problem.packed_queries = queries.packing;
  problem.packed_keys = keys.packing;
  problem.type = q.type();
  problem.kv_type = k.type();
  problem.out_type = out.type();
  problem.q = rows_view(q);
  problem.k = rows_view(k);
  problem.v = rows_view(v);
  problem.out = rows_view(out);
  problem.lse = lse.view({kBatch, kHead, kRow});
}

}  // namespace

Side::Side(const Argument& operand, const Argument& starts, std::int64_t max_seqlen,
           const char* max_name, const char* dense_axes, const char* packed_axes) {
  if (!starts.given()) {
    if (max_seqlen != 0) reject(max_name, " is ", max_seqlen, " but ", starts.name(), " is absent");
    operand.expect_rank(4, dense_axes);
    batch = operand.extent(0);
    longest = packing.rows = operand.extent(1);
    return;
  }
  starts.expect_type({kInt32});
  starts.expect_rank(1, "(B + 1)");
  if (starts.extent(0) == 0) reject(starts.name(), " is empty; expected B + 1 offsets");
  operand.expect_rank(3, packed_axes);
  packing = {starts.view({kBatch}), operand.extent(0)};
  if (max_seqlen < 0) reject(max_name, " is ", max_seqlen, "; expected 0 or more");
  batch = starts.extent(0) - 1;
  longest = static_cast<int>(smaller<std::int64_t>(max_seqlen, packing.rows));
}

void Side::expect_rows(const Argument& argument, int heads, int size, const char* dense_axes,
                       const char* packed_axes) const {
  if (packing.starts) return argument.expect_shape({packing.rows, heads, size}, packed_axes);
  argument.expect_shape({batch, packing.rows, heads, size}, dense_axes);
}

View rows_view(const Argument& argument) { return argument.view({kBatch, kRow, kHead, kColumn}); }

std::pair<const char*, const char*> cache_axes(const Argument& page_table) {
  if (page_table.given()) return {"(N, page_size, Hk, D)", "(N, page_size, Hk, Dv)"};
  return {"(B, Sk, Hk, D)", "(B, Sk, Hk, Dv)"};
}

std::pair<Paging, int> read_pages(const Argument& page_table, const Argument& pages, int batch) {
  page_table.expect_type({kInt32});
  page_table.expect_rank(2, "(B, max_pages)");
  page_table.expect_shape({batch, page_table.extent(1)}, "(B, max_pages)");
  const std::int64_t capacity = std::int64_t{page_table.extent(1)} * pages.extent(1);
  if (capacity > kMaxLength) {
    reject("page_table lists ", capacity, " keys for each sequence; expected at most 2^29");
  }
  return {{page_table.view({kBatch, kColumn}), larger(pages.extent(1), 1), pages.extent(0)},
          pages.extent(0) == 0 ? 0 : static_cast<int>(capacity)};
}

View read_scale(const Argument& scale, const Argument& tensor, int batch, int kv_heads) {
  if (!scale.given()) return {};
  if (tensor.type() != kFloat8E4M3) {
    reject(scale.name(), " is given but ", tensor.name(), " is ", tensor.type(),
           "; expected float8_e4m3");
  }
  scale.expect_type({kFloat32});
  scale.expect_broadcast_to({batch, kv_heads}, "(B, Hk)");
  return scale.view({kBatch, kHead});
}

void read_operands(const tw_attention_args& args, Problem& problem) {
  read_shapes(args, problem);
  const auto forward_only = [&](const char* name, const char* what) {
    if (problem.pass == Pass::kBackward)
      throw Fault(Failure::kUnsupported, text(name, ": no backend differentiates ", what));
  };
  if (const Argument table{"page_table", args.page_table}; table.given()) {
    forward_only("page_table", "a paged cache");
    std::tie(problem.paging, problem.keys) = read_pages(table, {"k", args.k}, problem.batch);
  }
  if (problem.kv_type == kFloat8E4M3) forward_only("k", "float8_e4m3");

  const auto scale = [&](const Argument& argument, const Argument& tensor) {
    return read_scale(argument, tensor, problem.batch, problem.kv_heads);
  };
  problem.q_scale = scale({"q_scale", args.q_scale}, {"q", args.q});
  problem.k_scale = scale({"k_scale", args.k_scale}, {"k", args.k});
  problem.v_scale = scale({"v_scale", args.v_scale}, {"v", args.v});
}

}  // namespace tw
