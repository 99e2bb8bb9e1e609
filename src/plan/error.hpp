// Failures inside the library are exceptions. The C entry points turn them into statuses.
#pragma once

#include <cstdint>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "core/numbers.hpp"

namespace tw {

// The values are those of tw_status.
enum class Failure : std::uint8_t {
  kInvalidArgument = 1,
  kUnsupported = 2,
  kWorkspaceTooSmall = 3,
  kDevice = 4,
  kInterrupted = 7,
};

class Fault : public std::runtime_error {
 public:
  Fault(Failure failure, const std::string& message) : runtime_error(message), failure_(failure) {}
  [[nodiscard]] Failure failure() const { return failure_; }

 private:
  Failure failure_;
};

inline std::ostream& operator<<(std::ostream& stream, DType type) {
  switch (type) {
    case DType::kAbsent: return stream << "absent";
    case DType::kFloat16: return stream << "float16";
    case DType::kBFloat16: return stream << "bfloat16";
    case DType::kFloat32: return stream << "float32";
    case DType::kFloat64: return stream << "float64";
    case DType::kFloat8E4M3: return stream << "float8_e4m3";
    case DType::kInt32: return stream << "int32";
    case DType::kInt64: return stream << "int64";
    case DType::kBool: return stream << "bool";
  }
  return stream << "unknown type " << static_cast<int>(type);
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw Fault(Failure::kInvalidArgument, text(parts...));
}

}  // namespace tw
