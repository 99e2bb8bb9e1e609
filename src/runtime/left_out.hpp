// Why this build lacks a backend. cmake/Backends.cmake generates the definition.
#pragma once

#include <string_view>

namespace tw {

// Such as "TILEWISE_CUDA is OFF". Empty if the backend is built, or if no backend has this name.
const char* why_left_out(std::string_view backend);

}  // namespace tw
