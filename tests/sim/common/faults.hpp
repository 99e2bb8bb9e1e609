// The faults that a model finds in a kernel, and those that a test plants in the model to show that
// it would find them.
#pragma once

#include <cstddef>
#include <span>
#include <stdexcept>
#include <string_view>

namespace sim {

// A kernel did something whose outcome on a card is undefined.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

// Which of `names` TILEWISE_MODEL_FAULT holds, counted from 1; or 0 if it is not set.
std::size_t planted_fault(std::span<const std::string_view> names);

}  // namespace sim
