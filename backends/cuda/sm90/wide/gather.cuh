// How the wide kernel's output groups fill the stages. Eight threads copy each key of a tile. Each
// of the eight looks up that key for another tile, so that pages of any size and top-k lists cost
// one look-up in eight tiles.
#pragma once

#include "core/cache.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/float8.cuh"
#include "cuda/sm90/wide/state.cuh"

namespace tw::sm90 {

template <class Config>
class WideGather {
 public:
  // For a job that has keys. Its tiles must be requested in order.
  TW_DEVICE WideGather(const ServingArguments& arguments, WideShared<Config>& shared,
                       const WideJob& job)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        job_(job),
        entry_(load_entry(0)) {}

  TW_DEVICE void request_keys(int tile, int stage) {
    if (TW_RARELY(tile % unsigned{kRowThreads} == 0)) look_up(tile);
    copy(shared_.stages[stage].k, key_, tile, problem_.head_size);
    if constexpr (!Config::kFp8) shared_.keys_full[stage].arrive_after_copies();
  }

  // Follows request_keys, for a cache that is not latent.
  TW_DEVICE void request_values(int tile, int stage) const {
    copy(shared_.stages[stage].v, value_, tile, problem_.value_size);
    if constexpr (!Config::kFp8) shared_.values_full[stage].arrive_after_copies();
  }

  // An fp8 tile is full only after this.
  TW_DEVICE void widen(int stage) const {
    widen_in_place(shared_.stages[stage].k);
    shared_.keys_full[stage].arrive();
    if constexpr (!Config::kLatent) {
      widen_in_place(shared_.stages[stage].v);
      shared_.values_full[stage].arrive();
    }
  }

 private:
  using Element = typename Config::Element;
  using Stored = std::conditional_t<Config::kFp8, Float8, Element>;
  static constexpr int kRowThreads = Config::kGatherThreads / Config::kKeyTile;
  static constexpr int kChunkColumns = cuda::kChunkBytes / sizeof(Stored);
  static constexpr int kPassColumns = kRowThreads * kChunkColumns;

  TW_DEVICE static unsigned thread() { return ptx::fresh_thread_index() - kGroupThreads; }

  // Among the job's keys, or the slots of its list: the one that this thread looks up.
  [[nodiscard]] TW_DEVICE int own_place(int first_tile) const {
    const unsigned own = thread();
    return job_.keys.begin + first_tile * Config::kKeyTile +
           static_cast<int>(own % kRowThreads * Config::kKeyTile + own / kRowThreads);
  }

  // The first load of a look-up: from the top-k list, or else from the page table. A place past the
  // job's end repeats the last.
  [[nodiscard]] TW_DEVICE int load_entry(int first_tile) const {
    const int place = smaller(own_place(first_tile), job_.keys.end - 1);
    if (problem_.top_k) return *job_.list.entry(place);
    if (!problem_.is_paged()) return 0;
    return listed_page(problem_.paging, job_.batch, arguments_.page_size.divide(place).quotient);
  }

  TW_DEVICE void look_up(int first_tile) {
    const int place = own_place(first_tile);
    const int key = problem_.top_k ? entry_ : place;
    key_ = value_ = nullptr;
    if (place < job_.keys.end && (!problem_.top_k || job_.list.sees(key))) {
      Slot slot{job_.batch, job_.sequence.key_rows.begin + key};
      if (problem_.is_paged()) {
        const auto [index, row] = arguments_.page_size.divide(key);
        const int page = problem_.top_k ? listed_page(problem_.paging, job_.batch, index) : entry_;
        slot = {clamped(page, 0, problem_.paging.pages - 1), row};
      }
      key_ = slot.in<const Stored>(problem_.k, job_.kv_head);
      value_ = slot.in<const Stored>(problem_.v, job_.kv_head);
    }
    entry_ = load_entry(first_tile + kRowThreads);
  }

  // A chunk of e4m3 will widen to two, and waits in the place of one of them. Half of the threads
  // choose each, so that the eight of a row meet different banks.
  template <class Tile>
  [[nodiscard]] TW_DEVICE static std::uint32_t own_chunk(const Tile& tile) {
    const unsigned own = thread();
    const unsigned nth = own % kRowThreads;
    return ptx::shared_address(&tile) +
           Tile::offset(own / kRowThreads, Config::kFp8 ? 2 * nth + nth / 4 : nth);
  }

  // Calls visit(offset from own_chunk, columns from the thread's first) for each of its chunks.
  template <class Tile, class Visit>
  TW_DEVICE static void for_each_chunk(Visit visit) {
    TW_UNROLL
    for (int column = 0; column < Tile::kColumns; column += kPassColumns) {
      const bool is_whole_pass = column + kPassColumns <= Tile::kColumns;
      if (is_whole_pass || thread() % kRowThreads < kRowThreads / 2)
        visit(column / Tile::kPanelColumns * Tile::kPanelBytes, column);
    }
  }

  template <class Tile>
  TW_DEVICE static void copy(const Tile& tile, const Stored* looked_up, unsigned nth, int columns) {
    const unsigned own = thread();
    const Stored* row = cuda::pointer_of_lane(
        looked_up, static_cast<int>(own / kRowThreads * kRowThreads + nth % kRowThreads));
    const auto first = static_cast<int>(own % kRowThreads) * kChunkColumns;
    const int left = row == nullptr ? 0 : columns - first;
    const Stored* source = ptx::opaque(row + first);
    const std::uint32_t target = own_chunk(tile);
    for_each_chunk<Tile>([&](int offset, int column) TW_LAMBDA {
      if constexpr (Config::kFp8) {
        ptx::copy_async(target + offset, source + column,
                        clamped(left - column, 0, cuda::kChunkBytes));
      } else {
        ptx::copy_async(target + offset, source + column, column < left);
      }
    });
  }

  // An e4m3 value is exact in either 16-bit type.
  TW_DEVICE static std::uint32_t as_element(std::uint32_t halves) {
    if constexpr (std::is_same_v<Element, Half>) {
      return halves;
    } else {
      return ptx::pack<Element>(ptx::Math::widen(Half{static_cast<std::uint16_t>(halves)}),
                                ptx::Math::widen(Half{static_cast<std::uint16_t>(halves >> 16)}));
    }
  }

  template <class Tile>
  TW_DEVICE static void widen_in_place(const Tile& tile) {
    const std::uint32_t own = own_chunk(tile);
    const bool is_second = thread() % kRowThreads >= 4;
    for_each_chunk<Tile>([&](int offset, int) TW_LAMBDA {
      const auto store = [&](std::uint32_t to, std::uint32_t low, std::uint32_t high) TW_LAMBDA {
        const uint2 left = ptx::widen_halves(low);
        const uint2 right = ptx::widen_halves(high);
        ptx::store_shared(to + offset, uint4{as_element(left.x), as_element(left.y),
                                             as_element(right.x), as_element(right.y)});
      };
      const uint4 raw = ptx::load_shared(own + offset);
      store(own, is_second ? raw.z : raw.x, is_second ? raw.w : raw.y);
      store(own ^ cuda::kChunkBytes, is_second ? raw.x : raw.z, is_second ? raw.y : raw.w);
    });
  }

  const ServingArguments& arguments_;
  const Problem& problem_;
  WideShared<Config>& shared_;
  const WideJob& job_;
  const Stored* key_ = nullptr;  // The rows that this thread has looked up. Null is no key.
  const Stored* value_ = nullptr;
  int entry_;  // For its next look-up, and loaded so early that nothing waits for it.
};

}  // namespace tw::sm90
