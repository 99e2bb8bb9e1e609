// CUDA's and HIP's runtimes report a failure as a status, and give its text on request. A model's
// text is the reason for its latest failure, so that a violation reaches the test's report.
#pragma once

#include <string>
#include <utility>

namespace sim {

inline std::string last_error;

template <class Status>
Status fail(Status status, std::string reason) {
  last_error = std::move(reason);
  return status;
}

}  // namespace sim
