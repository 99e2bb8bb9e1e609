// The gradients of the bias and of the sinks. Each is a kernel of its own, which runs after the
// others and reads the TermsTable that they leave in the workspace.
#pragma once

#include <optional>

#include "core/backend.hpp"

namespace tw::hip {

std::optional<Refusal> refuse_bias_gradient(const Problem& problem);
void load_bias_gradient();
void launch_bias_gradient(const Problem& problem, const Launch& launch);

void load_sink_gradient();
void launch_sink_gradient(const Problem& problem, const Launch& launch);

}  // namespace tw::hip
