// Checks on one tensor argument. Each failure names the argument, what it found and what it wanted.
#pragma once

#include <tilewise/tilewise.h>

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "core/problem.hpp"

namespace tw {

// For example "cuda:1".
std::string name_of(tw_device device);

// The role of each of a tensor's axes, as the View stride that it fills.
using Axes = std::initializer_list<std::int64_t View::*>;
inline constexpr auto kBatch = &View::batch_stride;
inline constexpr auto kHead = &View::head_stride;
inline constexpr auto kRow = &View::row_stride;
inline constexpr auto kColumn = &View::column_stride;

class Argument {
 public:
  Argument(const char* name, const tw_tensor& tensor) : name_(name), tensor_(tensor) {}

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] bool given() const { return tensor_.dtype != TW_ABSENT; }
  [[nodiscard]] bool blank() const { return !given() && tensor_.data == nullptr; }
  [[nodiscard]] DType type() const { return static_cast<DType>(tensor_.dtype); }
  [[nodiscard]] int rank() const { return tensor_.rank; }
  [[nodiscard]] int extent(int axis) const { return static_cast<int>(tensor_.shape[axis]); }

  // What must hold before anything else is read: rank, extents, device, pointer and reach.
  void check_well_formed(tw_device device, bool needs_data) const;

  void expect_type(std::initializer_list<DType> types) const;
  void expect_rank(int expected, const char* axes) const;
  void expect_shape(std::initializer_list<int> shape, const char* axes) const;
  void expect_shape_of(const Argument& other) const;
  void expect_broadcast_to(std::initializer_list<int> shape, const char* axes) const;

  // For outputs.
  void expect_distinct_elements() const;
  void expect_apart_from(const Argument& other) const;

  // Axes align at the last one, as in broadcasting. Those of extent 1 get stride 0.
  [[nodiscard]] View view(Axes axes) const;

 private:
  // The bytes [first, first + size) hold all that is reached along the axes whose stride is not a
  // multiple of `period` bytes. Period 0 counts every axis.
  struct Footprint {
    std::int64_t first;
    std::int64_t size;
  };
  [[nodiscard]] Footprint footprint(std::int64_t period) const;
  [[nodiscard]] std::int64_t element_bytes() const;
  [[nodiscard]] bool empty() const;

  const char* name_;
  const tw_tensor& tensor_;
};

// No output may overlap itself, another, or an input.
void expect_no_overlap(std::span<const Argument> inputs, std::span<const Argument> outputs);

}  // namespace tw
