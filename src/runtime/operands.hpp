// Where the rows of a call's tensors lie: dense, packed or in pages. Throws Fault.
#pragma once

#include <utility>

#include "runtime/tensor.hpp"

namespace tw {

// The batch, the rows and the packing of a tensor of tokens.
struct Side {
  int batch;
  int longest;
  Packing packing;

  Side(const Argument& operand, const Argument& starts, std::int64_t max_seqlen,
       const char* max_name, const char* dense_axes, const char* packed_axes);

  void expect_rows(const Argument& argument, int heads, int size, const char* dense_axes,
                   const char* packed_axes) const;
};

View rows_view(const Argument& argument);

// Those of keys and of values that are not packed, for messages.
std::pair<const char*, const char*> cache_axes(const Argument& page_table);

// With the most keys that a sequence can have.
std::pair<Paging, int> read_pages(const Argument& page_table, const Argument& pages, int batch);

View read_scale(const Argument& scale, const Argument& tensor, int batch, int kv_heads);

// The sizes, types and views of q, k, v, out and lse, with their pages and scales.
void read_operands(const tw_attention_args& args, Problem& problem);

}  // namespace tw
