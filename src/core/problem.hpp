// One validated attention call, as plain data that any kernel can take by value.
#pragma once

#include <cstdint>

#include "core/cell_map.hpp"
#include "core/numbers.hpp"

namespace tw {

// An open side of a window: wider than any length and offset together.
inline constexpr std::int64_t kUnbounded = std::int64_t{1} << 40;

// Any tensor, addressed by role. An axis that it lacks or broadcasts has stride 0.
struct View {
  void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  TW_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] TW_INLINE T* at(int batch, int head = 0, int row = 0) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

struct Dropout {
  std::uint32_t threshold = 0;  // A weight whose 32 random bits fall below this is dropped.
  double gain = 1;              // 1 / (1 - rate)
  std::uint64_t seed = 0;
  const std::uint64_t* device_seed = nullptr;
};

enum class Pass : std::uint8_t { kForward, kBackward };

// The extents of a tensor that broadcasts to (B, H, Sq, Sk).
struct ScoreShape {
  int batch = 1;
  int heads = 1;
  int queries = 1;
  int keys = 1;
};

// The gradient of the loss with respect to each of these.
struct Gradients {
  View out, lse;                // Inputs. d_out has q's type, and d_lse is optional.
  View q, k, v;                 // Outputs.
  DType type = DType::kAbsent;  // Of d_q, d_k and d_v.
  View bias, sinks;             // Optional outputs.
  ScoreShape bias_shape;
};

// A packed (varlen) batch: sequences lie end to end along a tensor's rows, with no batch stride.
struct Packing {
  View starts;   // Absent if each sequence has rows of its own.
  int rows = 0;  // Of the tensor, either way.
};

// A cache in pages. The batch stride of k and v then steps from page to page.
struct Paging {
  View table;  // Absent if there are no pages. Its columns are a sequence's pages, in order.
  int page_size = 1;
  int pages = 0;
};

// Each query token's own list of keys: see core/top_k.hpp.
struct TopK {
  View indices;  // By sequence, KV head and token. Its columns are a list's slots.
  int slots = 0;
  bool is_given = false;  // The lists may be empty, or not yet allocated.

  TW_INLINE explicit operator bool() const { return is_given; }
};

struct Problem {
  int batch = 0;
  int heads = 0;
  int kv_heads = 0;
  int queries = 0;  // The most that a sequence has.
  int keys = 0;     // The most that a sequence can have; in a cache, its capacity.
  int head_size = 0;
  int value_size = 0;

  DType type = DType::kAbsent;     // Of q.
  DType kv_type = DType::kAbsent;  // Of k and v: q's type, or fp8.
  DType out_type = DType::kAbsent;
  DType bias_type = DType::kAbsent;

  View q, k, v, out, lse;

  // Which keys a row sees; core/sequence.hpp reads these.
  std::int64_t window_left = kUnbounded;
  std::int64_t window_right = kUnbounded;
  bool has_q_offset = false;
  int q_offset = 0;
  View q_offsets, q_lengths, kv_starts, kv_lengths;

  // What happens to a score; core/scores.hpp reads these.
  double scale = 1;
  double softcap = 0;
  View alibi_slopes, bias, mask;
  View sinks;
  Dropout dropout;

  Packing packed_queries, packed_keys;
  Paging paging;
  View q_scale, k_scale, v_scale;  // Of fp8 tensors, by sequence and KV head. Absent means 1.

  bool batch_invariant = false;
  bool deterministic = false;
  bool lacks_workspace = false;  // The caller has lent none, so no merely faster plan may need one.

  Pass pass = Pass::kForward;
  Gradients d;  // In the backward pass, which reads out and lse.

  CellMap cells;   // The block mask, or the planner's summary of `mask`.
  View tree_mask;  // Which of the keys from q_offset on each row sees.
  TopK top_k;

  [[nodiscard]] TW_INLINE int group_size() const { return heads / kv_heads; }
  [[nodiscard]] TW_INLINE bool is_packed() const {
    return packed_queries.starts || packed_keys.starts;
  }
  [[nodiscard]] TW_INLINE bool is_paged() const { return static_cast<bool>(paging.table); }
  [[nodiscard]] TW_INLINE int kv_head_of(int head) const { return head / group_size(); }

  // Whether the values are the leading columns of the keys, as in multi-head latent attention.
  [[nodiscard]] bool is_latent() const {
    return k && k.data == v.data && value_size <= head_size && k.batch_stride == v.batch_stride &&
           k.head_stride == v.head_stride && k.row_stride == v.row_stride &&
           k.column_stride == v.column_stride;
  }

  // The GQA-packed rows that a token takes up. Under top-k a tile has one token, and so is padded.
  [[nodiscard]] TW_INLINE int rows_per_token(int tile_rows) const {
    return top_k ? ceil_div(group_size(), tile_rows) * tile_rows : group_size();
  }

  // Whether a factor on all scores can be deferred into the multiply-add before the exponential. It
  // must keep the scores' order, and a logit divided by it must stay in range.
  TW_INLINE static bool can_defer(double factor) { return factor > 1e-9 && factor < 1e9; }

  // Plain scores are q.k times a positive scale, which a kernel can fold into the exponential.
  [[nodiscard]] TW_INLINE bool has_plain_scores() const {
    return can_defer(scale) && softcap == 0 && !alibi_slopes && !bias && !mask && !tree_mask &&
           dropout.threshold == 0;
  }

  // A key mask, such as a padding mask, is the same for every row and head of a sequence.
  [[nodiscard]] TW_INLINE bool has_key_mask() const {
    return mask && (mask.row_stride == 0 || queries == 1) &&
           (mask.head_stride == 0 || heads == 1) && mask.column_stride == 1;
  }

  // Whether no tensor holds lengths or offsets.
  [[nodiscard]] TW_INLINE bool sequences_are_alike() const {
    return !q_lengths && !kv_starts && !kv_lengths && !q_offsets && !is_packed();
  }

  // Whether q has the rows for every sequence to be as long as the longest.
  [[nodiscard]] bool may_be_even() const {
    return !packed_queries.starts || std::int64_t{batch} * queries <= packed_queries.rows;
  }

  // Whether every tile costs the same.
  [[nodiscard]] TW_INLINE bool is_uniform() const {
    return window_left == kUnbounded && window_right == kUnbounded && !q_lengths && !kv_starts &&
           !kv_lengths && !is_packed() && !cells && (!has_key_mask() || lacks_workspace);
  }
};

}  // namespace tw
