// Borrowed views of arrays, with their element types and devices. Part of tilewise.hpp.
#ifndef TILEWISE_TENSOR_HPP
#define TILEWISE_TENSOR_HPP

#include <tilewise/tilewise.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string>
#include <tilewise/error.hpp>
#include <type_traits>
#include <utility>

namespace tilewise {

namespace detail {
// A std::mdspan, or that of its reference implementation. A Kokkos View has traits of its own.
template <class T, class = void>
inline constexpr bool kHasMemorySpace = false;
template <class T>
inline constexpr bool kHasMemorySpace<T, std::void_t<typename T::memory_space>> = true;
template <class T, class = typename T::mapping_type, class = typename T::accessor_type>
using IfMdspan = std::enable_if_t<!kHasMemorySpace<T>>;
}  // namespace detail

// Storage for narrow elements. To use another type, such as __half, specialise dtype_of.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};

template <class T>
inline constexpr tw_dtype dtype_of = TW_ABSENT;
template <>
inline constexpr tw_dtype dtype_of<Float8E4M3> = TW_FLOAT8_E4M3;
template <>
inline constexpr tw_dtype dtype_of<Float16> = TW_FLOAT16;
template <>
inline constexpr tw_dtype dtype_of<BFloat16> = TW_BFLOAT16;
template <>
inline constexpr tw_dtype dtype_of<float> = TW_FLOAT32;
template <>
inline constexpr tw_dtype dtype_of<double> = TW_FLOAT64;
template <>
inline constexpr tw_dtype dtype_of<std::int32_t> = TW_INT32;
template <>
inline constexpr tw_dtype dtype_of<std::int64_t> = TW_INT64;
template <>
inline constexpr tw_dtype dtype_of<bool> = TW_BOOL;

using Device = tw_device;
constexpr Device cpu() { return {TW_CPU, 0}; }
constexpr Device cuda(int index = 0) { return {TW_CUDA, index}; }
constexpr Device hip(int index = 0) { return {TW_HIP, index}; }

// To let an array type stand wherever a Tensor does, specialise this with a function
// `static tw_tensor describe(const Array&)`. kokkos.hpp does so for Views.
template <class Array, class = void>
struct ArrayTraits {};

// An mdspan is taken to be on the CPU: see Tensor::on.
template <class Span>
struct ArrayTraits<Span, detail::IfMdspan<Span>> {
  static tw_tensor describe(const Span& span) {
    using Element = typename Span::value_type;
    static_assert(dtype_of<Element> != TW_ABSENT, "specialise tilewise::dtype_of for this type");
    static_assert(Span::rank() <= TW_MAX_RANK, "a Tensor has at most four axes");
    tw_tensor tensor{
        const_cast<Element*>(span.data_handle()), cpu(), dtype_of<Element>, Span::rank(), {}, {}};
    for (int axis = 0; axis < tensor.rank; ++axis) {
      tensor.shape[axis] = static_cast<std::int64_t>(span.extent(axis));
      tensor.strides[axis] = static_cast<std::int64_t>(span.stride(axis));
    }
    return tensor;
  }
};

// A shape: a braced list, or any range of integers.
class Extents {
 public:
  Extents(std::initializer_list<std::int64_t> list) { assign(list); }

  template <class Range, class = decltype(std::begin(std::declval<const Range&>()))>
  Extents(const Range& range) {
    assign(range);
  }  // NOLINT(google-explicit-constructor)

 private:
  friend class Tensor;

  template <class Range>
  void assign(const Range& range) {
    for (const auto& extent : range) {
      if (rank_ < TW_MAX_RANK) shape_[rank_] = static_cast<std::int64_t>(extent);
      ++rank_;
    }
    if (rank_ > TW_MAX_RANK) {
      throw Error(TW_INVALID_ARGUMENT,
                  "a Tensor has " + std::to_string(rank_) + " axes; expected at most 4");
    }
  }

  std::int32_t rank_ = 0;
  std::int64_t shape_[TW_MAX_RANK]{};
};

// A borrowed view. A default one is an optional argument that is not given.
class Tensor : public tw_tensor {
 public:
  Tensor() : tw_tensor{} {}
  Tensor(const tw_tensor& tensor) : tw_tensor(tensor) {}  // NOLINT(google-explicit-constructor)

  template <class Array, class = decltype(&ArrayTraits<Array>::describe)>
  Tensor(const Array& array)  // NOLINT(google-explicit-constructor)
      : tw_tensor(ArrayTraits<Array>::describe(array)) {}

  // These are dense, with the last axis fastest.
  Tensor(const void* elements, tw_dtype type, const Extents& extents, Device home = cpu())
      : tw_tensor(tw_dense(elements, home, type, extents.rank_, extents.shape_)) {}

  template <class T>
  Tensor(T* elements, const Extents& extents, Device home = cpu())
      : Tensor(elements, dtype_of<std::remove_const_t<T>>, extents, home) {
    static_assert(dtype_of<std::remove_const_t<T>> != TW_ABSENT,
                  "specialise tilewise::dtype_of for this type");
  }

  // The same with other strides, in elements.
  [[nodiscard]] Tensor strided(std::initializer_list<std::int64_t> steps) const {
    if (steps.size() != static_cast<std::size_t>(rank)) {
      throw Error(TW_INVALID_ARGUMENT, "a Tensor has " + std::to_string(steps.size()) +
                                           " strides; expected " + std::to_string(rank));
    }
    Tensor result = *this;
    std::copy(steps.begin(), steps.end(), result.strides);
    return result;
  }

  // The same, said to be in another device's memory.
  [[nodiscard]] Tensor on(Device home) const {
    Tensor result = *this;
    result.device = home;
    return result;
  }
};

// A Tensor that a call writes. Making one from a pointer to const still compiles, with a warning.
class Output : public Tensor {
 public:
  Output() = default;

  // NOLINTNEXTLINE(modernize-use-constraints): this header is C++17.
  template <class Source, class = std::enable_if_t<std::is_convertible_v<const Source&, Tensor>>>
  Output(const Source& source) : Tensor(source) {}  // NOLINT(google-explicit-constructor)

  Output(void* elements, tw_dtype type, const Extents& extents, Device home = cpu())
      : Tensor(elements, type, extents, home) {}

  template <class T>
  Output(T* elements, const Extents& extents, Device home = cpu())
      : Tensor(elements, extents, home) {}

  template <class T>
  [[deprecated("this output is const, and will be overwritten")]] Output(const T* elements,
                                                                         const Extents& extents,
                                                                         Device home = cpu())
      : Tensor(elements, extents, home) {}
};

}  // namespace tilewise

#endif  // TILEWISE_TENSOR_HPP
