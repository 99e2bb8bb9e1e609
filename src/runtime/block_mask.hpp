// Checks the arguments that hold or build a block mask.
#pragma once

#include <tilewise/tilewise.h>

#include "core/problem.hpp"
#include "plan/launch.hpp"

namespace tw {

// N, for tw_block_mask_size.
std::int64_t block_mask_size(std::int64_t queries, std::int64_t keys, std::int64_t capacity);

// Fills in Problem::cells and Problem::tree_mask. The operands have been read.
void read_block_masks(const tw_attention_args& args, Problem& problem);

MaskBuild validate_mask_build(const tw_block_mask_args& args, const Device& device);
MaskCount validate_mask_count(const tw_block_mask_args& args, std::int64_t part_rows,
                              std::int64_t part_keys, const tw_tensor& counts,
                              const Device& device);

// Throws if a mask's patterns did not fit. On a GPU this synchronises.
void check_capacity(const CellMap& map, const LaunchContext& context);

}  // namespace tw
