// Writing new keys and values into a cache. As with merging, the work comes in tasks that share
// nothing, so a platform only has to call run_task for each.
//
// Attention clamps a bad length or page number, which can only spoil its own result. Here that
// would overwrite another token, so the write is dropped instead.
#pragma once

#include <cstdint>

#include "core/cache.hpp"

namespace tw {

// One validated call.
struct Append {
  static constexpr int kRunBytes = 16;  // Of a new row, moved at a time.

  // The keys, or the values.
  struct Transfer {
    View tokens, cache, scale;
    int size = 0;
    bool aligned = false;  // Runs are contiguous, and aligned to their size on both sides.
  };

  int batch = 0;
  int kv_heads = 0;
  int longest = 0;   // The most new tokens that a sequence has.
  int capacity = 0;  // The most keys.
  int lanes = 1;     // Tasks that share a token's runs.
  DType type = DType::kAbsent;
  DType cache_type = DType::kAbsent;  // The same, or fp8.

  Packing packing;
  Paging paging;
  View kv_lengths;
  View slots;  // If given, it places the tokens, which are one sequence, in `paging`'s pages.
  DType slot_type = DType::kAbsent;
  Transfer k, v;  // For a latent cache, v has size 0.

  [[nodiscard]] TW_INLINE std::int64_t slot_count() const {
    return std::int64_t{paging.pages} * paging.page_size;
  }
  [[nodiscard]] TW_INLINE std::int64_t listed_slot(int token) const {
    return slot_type == DType::kInt64 ? *slots.at<const std::int64_t>(token)
                                      : *slots.at<const int>(token);
  }

  [[nodiscard]] TW_INLINE std::int64_t tasks() const {
    const int sequences = packing.starts ? smaller(batch, 1) : batch;
    return std::int64_t{sequences} * packing.rows * lanes;
  }
};

class AppendedToken {
 public:
  TW_INLINE AppendedToken(const Append& append, std::int64_t index)
      : append_(append),
        source_{static_cast<int>(index / append.packing.rows),
                static_cast<int>(index % append.packing.rows)} {
    if (append.packing.starts) source_.batch = sequence_at(source_.row);
  }

  TW_INLINE void write(int lane) {
    if (!(append_.slots ? read_slot() : find_slot())) return;
    switch (append_.type) {
      case DType::kFloat8E4M3: return write_as<Float8, Float8>(lane);
      case DType::kFloat16: return write_from<Half>(lane);
      case DType::kBFloat16: return write_from<BFloat16>(lane);
      case DType::kFloat32: return write_from<float>(lane);
      default: return write_from<double>(lane);
    }
  }

 private:
  template <class T, int kCount>
  struct alignas(kCount * sizeof(T)) Run {
    T at[kCount];
  };

  [[nodiscard]] TW_INLINE int start_of(int batch) const {
    return *append_.packing.starts.at<const int>(batch);
  }

  // The last one that starts no later. Searching keeps the work in proportion to the tokens,
  // however uneven the sequences are.
  [[nodiscard]] TW_INLINE int sequence_at(int row) const {
    Interval candidates{0, append_.batch};
    while (candidates.size() > 1) {
      const int middle = candidates.begin + candidates.size() / 2;
      candidates = start_of(middle) <= row ? Interval{middle, candidates.end}
                                           : Interval{candidates.begin, middle};
    }
    return candidates.begin;
  }

  // Each of these two is false if the token has no slot.
  TW_INLINE bool read_slot() {
    const std::int64_t slot = append_.listed_slot(source_.row);
    if (slot < 0 || slot >= append_.slot_count()) return false;
    const int page_size = append_.paging.page_size;
    target_ = {static_cast<int>(slot / page_size), static_cast<int>(slot % page_size)};
    return true;
  }

  TW_INLINE bool find_slot() {
    const auto [batch, row] = source_;
    const Interval all{0, append_.packing.rows};
    const Interval owned =
        append_.packing.starts ? Interval{start_of(batch), start_of(batch + 1)} : all;
    if (!all.contains(owned) || !owned.contains({row, row + 1}) || owned.size() > append_.longest)
      return false;
    const std::int64_t key =
        std::int64_t{*append_.kv_lengths.at<const int>(batch)} - owned.end + row;
    if (key < 0 || key >= append_.capacity) return false;
    target_ = {batch, static_cast<int>(key)};
    const Paging& paging = append_.paging;
    if (!paging.table) return true;
    target_ = {listed_page(paging, batch, target_.row / paging.page_size),
               target_.row % paging.page_size};
    return target_.batch >= 0 && target_.batch < paging.pages;
  }

  template <class From>
  TW_INLINE void write_from(int lane) const {
    if (append_.cache_type == DType::kFloat8E4M3) return write_as<From, Float8>(lane);
    write_as<From, From>(lane);
  }

  template <class From, class To>
  TW_INLINE void write_as(int lane) const {
    move<From, To>(append_.k, lane);
    move<From, To>(append_.v, lane);
  }

  template <class To, class From>
  TW_INLINE static To stored_form(From x, float scale) {
    if constexpr (std::is_same_v<From, To>) {
      return x;
    } else {
      // Whatever is stored under a scale of 0 stands for 0, unless it is the NaN of 0 / 0.
      return narrow<To>(static_cast<float>(widen(x)) / (scale == 0 ? 1 : scale));
    }
  }

  template <class From, class To>
  TW_INLINE void move(const Append::Transfer& transfer, int lane) const {
    constexpr int kRun = Append::kRunBytes / sizeof(From);
    const int runs = ceil_div(transfer.size, kRun);
    TW_NO_UNROLL
    for (int run = lane; run < append_.kv_heads * runs; run += append_.lanes) {
      const int head = run / runs;
      const int first = run % runs * kRun;
      const From* from = source_.in<const From>(transfer.tokens, head);
      To* to = target_.in<To>(transfer.cache, head);
      const float scale = scale_of(transfer.scale, source_.batch, head);
      if (transfer.aligned && first + kRun <= transfer.size) {
        const auto loaded = *reinterpret_cast<const Run<From, kRun>*>(from + first);
        Run<To, kRun> stored;
        for (int c = 0; c < kRun; ++c) stored.at[c] = stored_form<To>(loaded.at[c], scale);
        *reinterpret_cast<Run<To, kRun>*>(to + first) = stored;
        continue;
      }
      TW_NO_UNROLL
      for (int c = first; c < smaller(first + kRun, transfer.size); ++c) {
        to[c * transfer.cache.column_stride] =
            stored_form<To>(from[c * transfer.tokens.column_stride], scale);
      }
    }
  }

  const Append& append_;
  Slot source_;  // Its sequence, and its row of the new tensors.
  Slot target_{};
};

TW_INLINE void run_task(const Append& append, std::int64_t task) {
  AppendedToken(append, task / append.lanes).write(static_cast<int>(task % append.lanes));
}

}  // namespace tw
