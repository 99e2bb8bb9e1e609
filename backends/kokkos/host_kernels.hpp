// The common algorithm on the CPU, compiled for each instruction set.
#pragma once

#include "core/backend.hpp"

namespace tw::kokkos {

Plan plan_forward_on_host(const Problem& problem);
void run_forward_on_host(const Problem& problem, int threads);

Plan plan_decode_on_host(const Problem& problem);
void run_decode_on_host(const Problem& problem, int threads, void* workspace);

Plan plan_backward_on_host(const Problem& problem);
void run_backward_on_host(const Problem& problem, int threads, void* workspace);

}  // namespace tw::kokkos
