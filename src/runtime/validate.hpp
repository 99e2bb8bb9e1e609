// From the caller's arguments to a Problem that no backend needs to check again.
#pragma once

#include <tilewise/tilewise.h>

#include "core/backend.hpp"

namespace tw {

// Reads no tensor. Planning passes needs_data = false. Throws Fault.
Problem validate(const tw_attention_args& args, const Device& device, bool needs_data);

// Reads the length arrays, and reports the first entry that kernels would have to clamp.
void check_lengths(const Problem& problem, const Platform& platform, const Launch& launch);

// Checks the workspace against the plan, and against every tensor.
void check_workspace(const tw_attention_args& args, const Plan& plan, void* workspace,
                     std::size_t workspace_bytes);

}  // namespace tw
