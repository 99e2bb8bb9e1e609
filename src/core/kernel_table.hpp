// The hand-tuned backends each keep a table of the kernels in this build (cmake/Kernels.cmake
// generates it), and choose from it by one rule.
#pragma once

#include <optional>
#include <span>

#include "core/backend.hpp"

namespace tw {

struct Kernel {
  const char* name;
  Pass pass = Pass::kForward;
  DType type;
  bool modified;                // Whether it takes more than plain scores.
  bool only_softcap = false;    // Whether it takes nothing else, not even plain scores.
  bool paged = false;           // Whether it can follow a page table.
  bool fp8_cache = false;       // Whether its k and v are fp8 under a 16-bit q.
  bool decodes = false;         // Whether it folds heads and cuts keys, as core/decode.hpp has it.
  bool clears_unowned = false;  // Whether it also writes the rows of core/unowned.hpp.
  int head_size;                // The largest it takes.
  int value_size;
  int query_tile;
  int key_tile;
  int shared_bytes;
  int blocks_per_processor;
  int teraflops;  // Its rate on long, whole tiles. Only ratios within one table matter.

  void (*load)();  // On the current device.
  void (*launch)(const Problem& problem, const Plan& plan, const Launch& launch);
};

using KernelTable = std::span<const Kernel* const>;

// What no tuned kernel takes: wide types, odd head sizes and rows that are not 16-byte aligned.
// Nor q in fp8, unless the backend says that it does.
std::optional<Refusal> refuse_untuned(const Problem& problem, bool takes_fp8 = false);

// Plans the kernel that should finish first, with one block for each query tile; or in the backward
// pass, for each key tile. It looks only at the kernels that decode, or only at the others.
Verdict choose_kernel(KernelTable kernels, const Problem& problem, const Device& device,
                      bool decodes = false);

}  // namespace tw
