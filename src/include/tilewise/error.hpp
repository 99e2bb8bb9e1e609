// The exception of the C++ layer. Part of tilewise.hpp.
#ifndef TILEWISE_ERROR_HPP
#define TILEWISE_ERROR_HPP

#include <tilewise/tilewise.h>

#include <stdexcept>
#include <string>

namespace tilewise {

class Error : public std::runtime_error {
 public:
  Error(tw_status status, const std::string& message) : runtime_error(message), status_(status) {}
  [[nodiscard]] tw_status status() const noexcept { return status_; }

 private:
  tw_status status_;
};

namespace detail {
inline void check(tw_status status) {
  if (status != TW_OK) throw Error(status, tw_last_error());
}
}  // namespace detail

}  // namespace tilewise

#endif  // TILEWISE_ERROR_HPP
