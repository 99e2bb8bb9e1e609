// From the caller's arguments to an Append.
#pragma once

#include <tilewise/tilewise.h>

#include "core/tasks/append.hpp"
#include "plan/backend.hpp"

namespace tw {

// Reads no tensor. Throws Fault.
Append validate_append(const tw_append_args& given, const Device& device);

}  // namespace tw
