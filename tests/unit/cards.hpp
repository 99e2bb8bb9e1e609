// The cards and problems of the tests that plan with no card.
#pragma once

#include <string>
#include <vector>

#include "catch.hpp"
#include "plan/error.hpp"
#include "runtime/dispatch.hpp"

struct Card {
  tw::Device device;
  std::string backend;
  bool has_99k;
};

inline Card card(const char* name, int architecture, int sms, int kilobytes, const char* backend) {
  return {{tw::DeviceType::kCuda, 0, name, architecture, sms, kilobytes * 1024},
          backend,
          kilobytes == 99};
}

inline const Card kT4 = card("T4", 75, 40, 64, "sm75");
inline const Card kA100 = card("A100", 80, 108, 163, "sm80");
inline const Card kH100 = card("H100", 90, 132, 227, "sm90");
inline const std::vector<Card> kCards{kT4,   card("RTX 2070", 75, 36, 64, "sm75"),
                                      kA100, card("RTX 4090", 89, 128, 99, "sm80"),
                                      kH100, card("RTX 5090", 120, 170, 99, "sm80")};

inline tw::Problem problem_of(tw::DType type, int head_size, int length = 8192) {
  tw::Problem problem{.batch = 4,
                      .heads = 16,
                      .kv_heads = 16,
                      .queries = length,
                      .keys = length,
                      .head_size = head_size,
                      .value_size = head_size,
                      .type = type,
                      .kv_type = type,
                      .out_type = type};
  const tw::View rows{.row_stride = head_size, .column_stride = 1};
  problem.q = problem.k = problem.v = problem.out = rows;
  problem.d = {.out = rows, .q = rows, .k = rows, .v = rows, .type = type};
  return problem;
}

// Causal, with four query heads to each KV head, over pages of 16.
inline tw::Problem step_of(int batch, int queries, int keys) {
  static int integers = 0;
  tw::Problem problem = problem_of(tw::DType::kFloat16, 128, keys);
  problem.batch = batch;
  problem.queries = queries;
  problem.heads = 32;
  problem.kv_heads = 8;
  problem.window_right = 0;
  problem.kv_lengths = {&integers};
  problem.paging = {{&integers}, 16, 512};
  return problem;
}

inline std::string refusal_of(const char* backend, const tw::Problem& problem,
                              const tw::Device& device) {
  try {
    return tw::text("accepted by ", tw::choose_backend(backend, problem, device).plan.name);
  } catch (const tw::Fault& fault) {
    CHECK(fault.failure() == tw::Failure::kUnsupported);
    return fault.what();
  }
}
