// How the wide kernel's output groups fill the stages. Eight threads take each key, and look its
// row up for themselves, so pages of any size and top-k lists cost the same as a dense cache.
#pragma once

#include "core/cache.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/float8.cuh"
#include "cuda/sm90/wide/state.cuh"

namespace tw::sm90 {

template <class Config>
class WideGather {
 public:
  // How many tiles each load runs ahead of P V. A stage of K is free a tile before one of V is.
  static constexpr int kValueLead = Config::kStages - 1;
  static constexpr int kKeyLead = Config::kLatent ? kValueLead : Config::kStages;
  static constexpr int kWideningLead = 2;

  TW_DEVICE WideGather(const ServingArguments& arguments, WideShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  // Does what falls due once P V has reached `tile`, which may be as low as -kKeyLead.
  // `first_stage` is that of the job's first tile.
  TW_DEVICE void step(const WideJob& job, int tile, unsigned first_stage) const {
    const auto stage_of = [&](int nth) TW_LAMBDA { return (first_stage + nth) % Config::kStages; };
    const auto is_due = [&](int nth) TW_LAMBDA { return nth >= 0 && nth < job.tiles; };
    if (const int nth = tile + kValueLead; !Config::kLatent && is_due(nth)) {
      copy(shared_.stages[stage_of(nth)].values(), row_of(job, nth, problem_.v),
           problem_.value_size);
      shared_.values_full[stage_of(nth)].arrive_after_copies();
    }
    if (const int nth = tile + kKeyLead; is_due(nth)) {
      copy(shared_.stages[stage_of(nth)].k, row_of(job, nth, problem_.k), problem_.head_size);
      if constexpr (!Config::kFp8) shared_.keys_full[stage_of(nth)].arrive_after_copies();
    }
    if constexpr (Config::kFp8) {
      ptx::commit_copies();
      if (const int nth = tile + kWideningLead; is_due(nth)) {
        ptx::wait_for_copies<kKeyLead - kWideningLead>();
        widen_in_place(shared_.stages[stage_of(nth)].k);
        shared_.keys_full[stage_of(nth)].arrive();
      }
    }
  }

 private:
  using Element = typename Config::Element;
  using Stored = std::conditional_t<Config::kFp8, Float8, Element>;
  static constexpr int kRowThreads = Config::kGatherThreads / Config::kKeyTile;
  static constexpr int kChunkColumns = cuda::kChunkBytes / sizeof(Stored);
  static constexpr int kPassColumns = kRowThreads * kChunkColumns;

  TW_DEVICE static unsigned thread() { return ptx::fresh_thread_index() - kGroupThreads; }

  // Null if the thread's place in the tile has no key.
  [[nodiscard]] TW_DEVICE const Stored* row_of(const WideJob& job, int tile,
                                               const View& cache) const {
    int key = job.keys.begin + tile * Config::kKeyTile + static_cast<int>(thread() / kRowThreads);
    if (key >= job.keys.end) return nullptr;
    if (job.list) {
      ptx::prefetch_to_l1(job.list.entry(smaller(key + Config::kKeyTile, job.keys.end - 1)));
      key = job.list.key_at(key);
      if (key == KeyList::kNone) return nullptr;
    }
    Slot slot{job.batch, job.sequence.key_rows.begin + key};
    if (problem_.is_paged()) {
      const auto [page, row] = arguments_.page_size.divide(key);
      slot = {page_at(problem_.paging, job.batch, page), row};
    }
    return slot.in<const Stored>(cache, job.kv_head);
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
  TW_DEVICE static void copy(const Tile& tile, const Stored* row, int columns) {
    const int first = static_cast<int>(thread() % kRowThreads) * kChunkColumns;
    const int left = row == nullptr ? 0 : columns - first;
    const std::uint32_t target = own_chunk(tile);
    for_each_chunk<Tile>([&](int offset, int column) TW_LAMBDA {
      if constexpr (Config::kFp8) {
        ptx::copy_async(target + offset, row + first + column,
                        clamped(left - column, 0, cuda::kChunkBytes));
      } else {
        ptx::copy_async(target + offset, row + first + column, column < left);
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

  TW_DEVICE static void widen_in_place(const typename Config::KeyTile& tile) {
    const std::uint32_t own = own_chunk(tile);
    const bool is_second = thread() % kRowThreads >= 4;
    for_each_chunk<typename Config::KeyTile>([&](int offset, int) TW_LAMBDA {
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
};

}  // namespace tw::sm90
