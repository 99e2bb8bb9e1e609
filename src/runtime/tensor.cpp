#include "runtime/tensor.hpp"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <string>
#include <utility>

#include "plan/error.hpp"

namespace tw {
namespace {

// More than any address space, and little enough that sums of offsets cannot overflow.
constexpr std::int64_t kLongestReachBytes = std::int64_t{1} << 57;

template <class Values>
std::string joined(const Values& values, const char* separator) {
  std::string result;
  for (const auto& value : values) result += text(result.empty() ? "" : separator, value);
  return result;
}

template <class Values>
std::string tuple(const Values& values) {
  return text("(", joined(values, ", "), ")");
}

std::span<const std::int64_t> shape_of(const tw_tensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.rank)};
}

std::span<const std::int64_t> strides_of(const tw_tensor& tensor) {
  return {tensor.strides, static_cast<std::size_t>(tensor.rank)};
}

}  // namespace

std::string name_of(tw_device device) {
  switch (device.type) {
    case TW_CPU: return "cpu";
    case TW_CUDA: return text("cuda:", device.index);
    case TW_HIP: return text("hip:", device.index);
    default: return text("unknown device type ", device.type);
  }
}

std::int64_t Argument::element_bytes() const {
  if (tensor_.dtype <= TW_ABSENT || tensor_.dtype > TW_BOOL) {
    reject(name_, " has dtype ", tensor_.dtype, "; expected a tw_dtype");
  }
  return bytes_of(type());
}

bool Argument::empty() const { return std::ranges::count(shape_of(tensor_), 0) != 0; }

void Argument::check_well_formed(tw_device device, bool needs_data) const {
  if (!given()) {
    if (tensor_.data != nullptr) reject(name_, " has data but dtype TW_ABSENT; expected a type");
    return;
  }
  const std::int64_t bytes = element_bytes();
  if (rank() < 0 || rank() > TW_MAX_RANK) reject(name_, " has rank ", rank(), "; expected 0 to 4");
  for (const std::int64_t extent : shape_of(tensor_)) {
    if (extent < 0 || extent > kMaxLength) {
      reject(name_, " has shape ", tuple(shape_of(tensor_)), "; expected extents from 0 to 2^29");
    }
  }
  if (tensor_.device.type != device.type ||
      (device.type != TW_CPU && tensor_.device.index != device.index)) {
    reject(name_, " is on ", name_of(tensor_.device), "; expected ", name_of(device));
  }
  if (empty()) return;
  if (needs_data && tensor_.data == nullptr) reject(name_, " has NULL data; expected its elements");
  if (const auto excess = reinterpret_cast<std::uintptr_t>(tensor_.data) % bytes) {
    reject(name_, " starts ", excess, " bytes into an element; expected ", bytes,
           "-byte alignment");
  }
  for (int axis = 0; axis < rank(); ++axis) {
    const std::int64_t longest = kLongestReachBytes / bytes / tensor_.shape[axis];
    if (extent(axis) > 1 && (tensor_.strides[axis] > longest || tensor_.strides[axis] < -longest)) {
      reject(name_, " has strides ", tuple(strides_of(tensor_)),
             "; expected them to span under 2^57 bytes");
    }
  }
}

void Argument::expect_type(std::initializer_list<DType> types) const {
  if (std::ranges::count(types, type()) != 0) return;
  const bool repeats = types.size() == 2 && *types.begin() == *(types.begin() + 1);
  reject(name_, " is ", type(), "; expected ",
         repeats ? text(*types.begin()) : joined(types, " or "));
}

void Argument::expect_rank(int expected, const char* axes) const {
  if (rank() != expected)
    reject(name_, " has shape ", tuple(shape_of(tensor_)), "; expected ", axes);
}

void Argument::expect_shape(std::initializer_list<int> shape, const char* axes) const {
  if (std::ranges::equal(shape_of(tensor_), shape)) return;
  reject(name_, " has shape ", tuple(shape_of(tensor_)), "; expected ", axes, " = ", tuple(shape));
}

void Argument::expect_shape_of(const Argument& other) const {
  if (std::ranges::equal(shape_of(tensor_), shape_of(other.tensor_))) return;
  reject(name_, " has shape ", tuple(shape_of(tensor_)), "; expected ", other.name_, "'s ",
         tuple(shape_of(other.tensor_)));
}

void Argument::expect_broadcast_to(std::initializer_list<int> shape, const char* axes) const {
  bool fits = std::cmp_less_equal(rank(), shape.size());
  for (int axis = 0; fits && axis < rank(); ++axis) {
    fits = extent(axis) == 1 || extent(axis) == *(shape.end() - rank() + axis);
  }
  if (!fits) {
    reject(name_, " has shape ", tuple(shape_of(tensor_)), "; expected one that broadcasts to ",
           axes, " = ", tuple(shape));
  }
}

// Each axis must step over all that the axes of shorter stride reach.
void Argument::expect_distinct_elements() const {
  if (!given() || empty()) return;
  for (int axis = 0; axis < rank(); ++axis) {
    if (extent(axis) == 1) continue;
    const std::int64_t step = std::abs(tensor_.strides[axis]);
    std::int64_t reach = 0;
    for (int inner = 0; inner < rank(); ++inner) {
      if (inner == axis || extent(inner) == 1) continue;
      const std::int64_t inner_step = std::abs(tensor_.strides[inner]);
      if (inner_step <= step) reach += inner_step * (extent(inner) - 1);
    }
    if (step <= reach) {
      reject(name_, " has strides ", tuple(strides_of(tensor_)), " for shape ",
             tuple(shape_of(tensor_)), "; expected elements that do not overlap");
    }
  }
}

Argument::Footprint Argument::footprint(std::int64_t period) const {
  const std::int64_t bytes = element_bytes();
  // Tags in a pointer's top byte are no part of the address.
  const auto address = reinterpret_cast<std::uintptr_t>(tensor_.data) % kLongestReachBytes;
  Footprint result{static_cast<std::int64_t>(address), bytes};
  for (int axis = 0; axis < rank(); ++axis) {
    const std::int64_t steps = tensor_.shape[axis] - 1;  // A workspace's may not fit an int.
    if (steps == 0) continue;
    const std::int64_t stride = tensor_.strides[axis] * bytes;
    if (period != 0 && stride % period == 0) continue;
    result.first += std::min<std::int64_t>(stride, 0) * steps;
    result.size += std::abs(stride) * steps;
  }
  return result;
}

void Argument::expect_apart_from(const Argument& other) const {
  if (tensor_.data == nullptr || other.tensor_.data == nullptr || empty() || other.empty()) return;
  const Footprint mine = footprint(0);
  const Footprint theirs = other.footprint(0);
  if (mine.first + mine.size <= theirs.first || theirs.first + theirs.size <= mine.first) return;
  // Slices of one packed buffer interleave. They are apart if they are apart modulo some stride.
  for (int axis = 0; axis < rank(); ++axis) {
    if (extent(axis) == 1) continue;
    const std::int64_t period = std::abs(tensor_.strides[axis]) * element_bytes();
    const Footprint a = footprint(period);
    const Footprint b = other.footprint(period);
    const std::int64_t gap = ((b.first - a.first) % period + period) % period;
    if (gap >= a.size && gap + b.size <= period) return;
  }
  reject(name_, " overlaps ", other.name_, "; expected memory of its own");
}

View Argument::view(Axes axes) const {
  if (!given()) return {};
  View result{tensor_.data};
  if (result.data == nullptr || empty()) {
    // Never read, but it must count as given and as aligned.
    alignas(16) static char nothing = 0;
    result.data = &nothing;
  }
  const auto* role = axes.end() - rank();
  for (int axis = 0; axis < rank(); ++axis, ++role) {
    result.*(*role) = extent(axis) == 1 || empty() ? 0 : tensor_.strides[axis];
  }
  if (empty()) result.column_stride = 1;
  return result;
}

void expect_no_overlap(std::span<const Argument> inputs, std::span<const Argument> outputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].expect_distinct_elements();
    for (const Argument& input : inputs) outputs[i].expect_apart_from(input);
    for (std::size_t earlier = 0; earlier < i; ++earlier)
      outputs[i].expect_apart_from(outputs[earlier]);
  }
}

}  // namespace tw
