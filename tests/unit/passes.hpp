// Holds passes that a test runs by itself, without the library's backends, to the oracle.
#pragma once

#include "catch.hpp"
#include "runtime/validate.hpp"
#include "support/oracle.hpp"

using RunPass = void (*)(const tw::Problem& problem);

inline void check_passes(const support::Case& spec, RunPass forward, RunPass backward) {
  INFO(spec.describe());
  support::Attention a(spec);
  const tilewise::Device cpu = tilewise::cpu();
  a.upload(tilewise::Context(), cpu, "kokkos");
  const tw_attention_args args = tilewise::to_args(
      a.q.upload(cpu), (a.pages.table ? a.pages.k : a.k).upload(cpu),
      (a.pages.table ? a.pages.v : a.v).upload(cpu), a.out.upload(cpu), a.options());
  forward(tw::validate({tw::Pass::kForward, args}, {}, true));
  if (spec.backward)
    backward(tw::validate({tw::Pass::kBackward, args, tilewise::to_args(a.gradients())}, {}, true));
  a.download();
  // NOLINTBEGIN(readability-container-size-empty): this form prints the violation.
  CHECK(check_accuracy(a).violation == "");
  if (spec.backward) CHECK(check_gradients(a).violation == "");
  // NOLINTEND(readability-container-size-empty)
  CHECK(a.guards_intact());
}
