// A host tensor of any type and layout, with a copy on a device.
//
// Every byte that is not an element (guards at both ends, gaps between rows) is 0xFF, which is NaN
// in each float type. So a stray read poisons a result, and a stray write shows.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/device.hpp"

namespace support {

using Index = std::array<std::int64_t, 4>;
using Shape = std::vector<std::int64_t>;

// Rounds to the nearest value of a float type. It shares nothing with the library's conversions.
// e4m3 has no infinity, and saturates.
double round_to(tw_dtype type, double value);
double epsilon_of(tw_dtype type);
double smallest_of(tw_dtype type);  // The smallest subnormal.
double lowest_of(tw_dtype type);
int bytes_of(tw_dtype type);
std::string name_of(tw_dtype type);

// Rows of e4m3 are padded to 16 bytes, so that any head size can be aligned.
enum class Layout : std::uint8_t {
  kDense,
  kHeadMajor,  // Axes 1 and 2 are stored the other way round.
  kSlice,      // Each axis is a prefix of a longer one; rows stay 16-byte aligned.
  kShared,     // Stride 0 along axis 0. For inputs only.
  // No tuned kernel takes the rest.
  kMisaligned,
  kOddRows,
  kEverySecond,
  kReversed,
};

class Array {
 public:
  Array() = default;
  Array(tw_dtype type, const Shape& shape, Layout layout = Layout::kDense);

  explicit operator bool() const { return tensor_.dtype != TW_ABSENT; }
  [[nodiscard]] tw_dtype type() const { return static_cast<tw_dtype>(tensor_.dtype); }
  [[nodiscard]] const Index& shape() const { return shape_; }  // Padded in front with ones.
  [[nodiscard]] std::int64_t size() const { return shape_[0] * shape_[1] * shape_[2] * shape_[3]; }

  // An index has four entries whatever the rank, and broadcasts: axes align at the last.
  [[nodiscard]] double get(const Index& index) const;
  void set(const Index& index, double value);

  // A row runs along the last axis, from an index whose last entry is 0.
  void get_row(const Index& index, std::span<double> row) const;
  void fill_row(const Index& index, double value);

  template <class Visit>
  void for_each_row(Visit visit) const {
    Index i{};
    for (i[0] = 0; i[0] < shape_[0]; ++i[0]) {
      for (i[1] = 0; i[1] < shape_[1]; ++i[1]) {
        for (i[2] = 0; i[2] < shape_[2] && shape_[3] > 0; ++i[2]) visit(i);
      }
    }
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for_each_row([&](Index i) {
      for (; i[3] < shape_[3]; ++i[3]) visit(i);
    });
  }

  template <class Value>
  void generate(Value value_at) {
    is_random_ = false;
    for_each([&](const Index& index) { set(index, value_at(index)); });
  }

  void fill(double value);
  // Normal random values that depend on the seed and the index, and not on the layout or shape.
  void randomise(std::uint64_t seed, double deviation = 1);
  // Whether the last call to write the whole array was `randomise`.
  [[nodiscard]] bool is_random() const { return is_random_; }

  // Copies the bits along the last axis, from an array of the same type.
  void copy_row(const Index& index, const Array& source, const Index& source_index);

  tilewise::Tensor upload(tilewise::Device device);
  // Takes the contents of an array like this one, and puts them where this one was uploaded.
  void reload(const Array& other);
  void download();

  [[nodiscard]] bool is_untouched(const Index& index) const;
  [[nodiscard]] bool only_elements_changed() const;
  [[nodiscard]] bool same_bytes(const Array& other) const { return bytes_ == other.bytes_; }

 private:
  [[nodiscard]] std::size_t offset_of(const Index& index) const;
  template <class Source>
  void write_row(const Index& index, Source bytes_for);

  tilewise::Tensor tensor_;
  Index shape_{};
  Index stride_bytes_{};
  std::int64_t origin_ = 0;
  std::vector<std::byte> bytes_;
  bool is_random_ = false;
  Buffer mirror_;
};

}  // namespace support
