// Looking into a plan: its launches, and the layout that it wants.

#include <string>

#include "api/call.hpp"
#include "catch.hpp"

TEST_CASE("A plan's launches can be read one by one, and lie within its workspace") {
  Call call;
  const bool backward = GENERATE(false, true);
  tw_plan plan{.size = sizeof plan};
  if (backward) {
    call.differentiate();
    REQUIRE(tw_attention_backward_plan(call.context.get(), &call.args, &call.gradients, &plan) ==
            TW_OK);
  } else {
    REQUIRE(tw_attention_forward_plan(call.context.get(), &call.args, &plan) == TW_OK);
  }
  tw_launch launch{.size = sizeof launch};
  const auto read = [&](std::int64_t index) {
    return tw_attention_launch(call.context.get(), &call.args, backward ? &call.gradients : nullptr,
                               index, &launch);
  };
  bool has_kernel = false;
  for (std::int64_t index = 0; index < plan.launch_count; ++index) {
    REQUIRE(read(index) == TW_OK);
    has_kernel |= std::string(launch.name) == plan.kernel;
    CHECK(launch.blocks > 0);
    CHECK(launch.workspace_offset + launch.workspace_bytes <= plan.workspace_bytes);
  }
  CHECK(has_kernel);
  CHECK(read(-1) == TW_INVALID_ARGUMENT);
  CHECK(read(plan.launch_count) == TW_INVALID_ARGUMENT);
  CHECK(std::string(tw_last_error()).starts_with("index is " + std::to_string(plan.launch_count)));
}

TEST_CASE("The CPU takes any layout") {
  const Call call;
  tw_layout layout{.size = sizeof layout, .head_size_multiple = -1, .row_alignment = -1};
  REQUIRE(tw_attention_layout(call.context.get(), &call.args, nullptr, &layout) == TW_OK);
  CHECK(layout.head_size_multiple == 1);
  CHECK(layout.row_alignment == 0);
  CHECK(tw_attention_layout(call.context.get(), &call.args, nullptr, nullptr) ==
        TW_INVALID_ARGUMENT);
}
