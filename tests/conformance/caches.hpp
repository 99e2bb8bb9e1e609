// The three kinds of cache, for tests that hold of each.
#pragma once

#include <array>
#include <cstdint>

#include "catch.hpp"
#include "conformance/target.hpp"

// Three tests, which call `body` with a Cache.
#define TEST_EACH_CACHE(name, tags, body)                                   \
  TEST_CASE(name " (dense cache)", tags) { body(Cache::kDense); }           \
  TEST_CASE(name " (paged cache)", tags "[paged]") { body(Cache::kPaged); } \
  TEST_CASE(name " (fp8 cache)", tags "[fp8]") {                            \
    require_fp8_cache();                                                    \
    body(Cache::kFp8);                                                      \
  }

namespace conformance {

enum class Cache : std::uint8_t { kDense, kPaged, kFp8 };

// The case with such a cache. Successive variants go through the page sizes and the types. Every
// second fp8 cache is paged.
inline support::Case stored_in(Cache cache, support::Case spec, int variant = 0) {
  constexpr std::array kPageSizes{16, 1, 48, 3, 256};
  const std::vector<tw_dtype>& types = target().types;
  spec.type = types[variant % types.size()];
  if (cache == Cache::kPaged || (cache == Cache::kFp8 && variant % 2 == 0))
    spec.page_size = kPageSizes.at(variant % kPageSizes.size());
  if (cache != Cache::kFp8) return spec;
  spec.type = variant / 2 % 2 == 0 ? TW_FLOAT16 : TW_BFLOAT16;
  spec.fp8_cache = true;
  spec.k_scale = spec.v_scale = {spec.batch, spec.kv_heads};
  return spec;
}

// Captures a call with one problem's data, and replays it with another's. Where there are no
// graphs, the second call still has the first one's arguments and its used workspace.
inline void replay(support::Attention& captured, support::Attention later) {
  run(captured);
  const support::Stopwatch graph(target().device, [&](void* queue) { captured.enqueue(queue); });
  captured.reload(std::move(later));
  static_cast<void>(graph.seconds());
  captured.download();
  CHECK(captured.guards_intact());
}

inline void require_fp8_cache() {
  if (!target().covers({.fp8_cache = true})) SKIP("the target has no fp8 cache");
}

}  // namespace conformance
