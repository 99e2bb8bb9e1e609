// Problems from every cell of the support table, for the planner alone.
#pragma once

#include <vector>

#include "core/problem.hpp"

// Both passes, prefill and decoding, odd and large heads, strided columns, pages and fp8 caches.
inline std::vector<tw::Problem> every_kind_of_call(tw::DType type) {
  constexpr tw::DType kFp8 = tw::DType::kFloat8E4M3;
  static int integers = 0;
  std::vector<tw::Problem> calls;
  for (const int size : {1, 64, 100, 256, 257, 512, 576}) {
    for (const int column_stride : {1, -2}) {
      for (const int queries : {1, 3000}) {
        tw::Problem call{.batch = 2, .heads = 8, .kv_heads = 2, .queries = queries, .keys = 4096};
        call.head_size = call.value_size = size;
        call.type = call.kv_type = type;
        call.out_type = type == kFp8 ? tw::DType::kBFloat16 : type;
        const tw::View rows{.row_stride = size, .column_stride = column_stride};
        call.q = call.k = call.v = call.out = rows;
        calls.push_back(call);
        if (type != kFp8) {
          calls.push_back(call);
          calls.back().pass = tw::Pass::kBackward;
          calls.back().d = {.out = rows, .q = rows, .k = rows, .v = rows, .type = type};
        }
        call.kv_lengths = {&integers};
        call.paging = {{&integers}, 16, 256};
        calls.push_back(call);
        if (bytes_of(type) == 2) call.kv_type = kFp8;
        calls.push_back(call);
      }
    }
  }
  return calls;
}
