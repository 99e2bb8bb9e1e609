// From the caller's arguments to a Problem that no backend needs to check again.
#pragma once

#include <tilewise/tilewise.h>

#include "plan/backend.hpp"

namespace tw {

// The caller's structs, at this version's full size.
struct Request {
  Pass pass;
  tw_attention_args args;
  tw_gradients gradients{};
};

// Reads no tensor. Planning passes needs_data = false. Throws Fault.
Problem validate(const Request& request, const Device& device, bool needs_data);

// Checks the workspace against the plan, and against every tensor.
void check_workspace(const Request& request, const Plan& plan, void* workspace,
                     std::size_t workspace_bytes);

}  // namespace tw
