// The table of options, TW_ATTENTION_OPTIONS, as data.
#pragma once

#include <tilewise/tilewise.h>

#include <vector>

#include "runtime/tensor.hpp"

namespace tw {

// Rejects flags that the table lacks, and a number that is set without its presence flag.
void check_flags(const tw_attention_args& args);

// Appends each optional input tensor that the caller set. `lse` is left out, since it is an output
// of the forward pass.
void append_option_tensors(const tw_attention_args& args, std::vector<Argument>& tensors);

// Checks each optional tensor whose element type the table fixes.
void check_option_dtypes(const tw_attention_args& args);

}  // namespace tw
