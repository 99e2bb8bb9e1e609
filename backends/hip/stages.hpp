// The launches that follow a main kernel. They are functions, since clang would compile a constant
// for the device too.
#pragma once

#include "plan/launch.hpp"

namespace tw::hip {

// After the forward kernel has decoded with split-KV.
const Stage* combine_stage();

// After the backward kernels, whose workspace they read: see terms_table.hpp.
const Stage* bias_gradient_stage();
const Stage* sink_gradient_stage();
const Stage* split_q_sum_stage();

}  // namespace tw::hip
