// Planning answers with a result, or with the reason why there is none.
#pragma once

#include <string>
#include <variant>

namespace tw {

struct Refusal {
  std::string reason;
};

template <class Result>
using OrRefusal = std::variant<Result, Refusal>;

}  // namespace tw
