#include "support/array.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <map>
#include <mutex>
#include <random>
#include <span>
#include <stdexcept>

namespace support {
namespace {

constexpr std::int64_t kGuardBytes = 256;
constexpr std::byte kUntouched{0xFF};

bool untouched(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte b) { return b == kUntouched; });
}

struct Format {
  int fraction_bits;
  int bias;
};

Format format_of(tw_dtype type) {
  switch (type) {
    case TW_FLOAT8_E4M3: return {3, 7};
    case TW_FLOAT16: return {10, 15};
    case TW_BFLOAT16: return {7, 127};
    case TW_FLOAT32: return {23, 127};
    default: return {52, 1023};
  }
}

// Many times faster than ldexp, which would be a seventh of the oracle's time.
double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

double decode16(Format format, unsigned bits) {
  const int exponent = static_cast<int>((bits & 0x7FFFU) >> format.fraction_bits);
  const int fraction = static_cast<int>(bits % (1U << format.fraction_bits));
  double magnitude = std::ldexp(fraction + (exponent == 0 ? 0 : 1 << format.fraction_bits),
                                std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (exponent == 2 * format.bias + 1) magnitude = fraction == 0 ? HUGE_VAL : std::nan("");
  return bits >= 0x8000U ? -magnitude : magnitude;
}

// Every value of a 16-bit type, by its bits. The first half rises, as far as infinity.
const std::vector<double>& values_of(tw_dtype type) {
  const auto tabulate = [](tw_dtype which) {
    std::vector<double> values(65536);
    for (unsigned bits = 0; bits < values.size(); ++bits)
      values[bits] = decode16(format_of(which), bits);
    return values;
  };
  static const std::vector<double> half = tabulate(TW_FLOAT16);
  static const std::vector<double> brain = tabulate(TW_BFLOAT16);
  return type == TW_FLOAT16 ? half : brain;
}

// The same for e4m3, whose first half rises as far as NaN.
const std::array<double, 256>& e4m3_values() {
  static const auto values = [] {
    std::array<double, 256> table{};
    for (int bits = 0; bits < 128; ++bits) {
      const double magnitude = bits < 8 ? bits / 512.0 : std::ldexp(8 + bits % 8, bits / 8 - 10);
      table.at(bits) = bits == 127 ? std::nan("") : magnitude;
      table.at(bits + 128) = -table.at(bits);
    }
    return table;
  }();
  return values;
}

std::uint8_t encode8(double value) {
  if (std::isnan(value)) return 0x7F;
  const double* first = e4m3_values().data();
  const auto bits =
      std::lower_bound(first, first + 127, std::abs(round_to(TW_FLOAT8_E4M3, value))) - first;
  return static_cast<std::uint8_t>(bits + (std::signbit(value) ? 0x80 : 0));
}

std::uint16_t encode16(tw_dtype type, double value) {
  if (std::isnan(value)) return 0x7FFF;
  const Format format = format_of(type);
  const auto first = values_of(type).begin();
  const auto infinity = first + ((2 * format.bias + 1) << format.fraction_bits);
  const auto bits = std::lower_bound(first, infinity, std::abs(round_to(type, value))) - first;
  return static_cast<std::uint16_t>(bits + (std::signbit(value) ? 0x8000 : 0));
}

template <class T>
T load(const std::byte* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
void store(std::byte* destination, T value) {
  std::memcpy(destination, &value, sizeof value);
}

void encode(tw_dtype type, double value, std::byte* destination) {
  switch (type) {
    case TW_FLOAT32: return store(destination, static_cast<float>(value));
    case TW_FLOAT64: return store(destination, value);
    case TW_INT32: return store(destination, static_cast<std::int32_t>(value));
    case TW_INT64: return store(destination, static_cast<std::int64_t>(value));
    case TW_BOOL: return store(destination, value != 0);
    case TW_FLOAT8_E4M3: return store(destination, encode8(value));
    default: return store(destination, encode16(type, value));
  }
}

// Encoded normal values. Drawing from a pool is many times faster than drawing and rounding each.
constexpr int kPoolBits = 16;
const std::vector<std::byte>& normal_pool(tw_dtype type, double deviation) {
  static std::mutex mutex;
  static std::map<std::pair<tw_dtype, double>, std::vector<std::byte>> pools;
  const std::scoped_lock lock(mutex);
  std::vector<std::byte>& pool = pools[{type, deviation}];
  if (pool.empty()) {
    pool.resize(std::size_t{8} << kPoolBits);
    std::mt19937_64 generator(type);
    std::normal_distribution<double> normal(0, deviation);
    for (std::size_t at = 0; at < pool.size(); at += 8) encode(type, normal(generator), &pool[at]);
  }
  return pool;
}

Index element_strides(tw_dtype type, Index shape, Layout layout) {
  if (type == TW_FLOAT8_E4M3) shape[3] = (shape[3] + 15) / 16 * 16;
  Index stored = shape;
  if (layout == Layout::kSlice)
    stored = {shape[0], shape[1] + 3, shape[2] + 1, shape[3] / 8 * 8 + 16};
  if (layout == Layout::kOddRows) stored[3] = shape[3] + 1 + shape[3] % 2;
  const std::int64_t column = layout == Layout::kEverySecond ? 2 : 1;
  const std::int64_t line = stored[3] * column;
  Index strides{stored[1] * stored[2] * line, stored[2] * line, line, column};
  if (layout == Layout::kHeadMajor) strides = {strides[0], line, stored[1] * line, column};
  if (layout == Layout::kShared) strides[0] = 0;
  if (layout == Layout::kReversed) strides = {strides[0], -strides[1], strides[2], -column};
  return strides;
}

}  // namespace

double round_to(tw_dtype type, double value) {
  if (type == TW_FLOAT8_E4M3) value = std::clamp(value, lowest_of(type), -lowest_of(type));
  if (type == TW_FLOAT64 || !std::isfinite(value) || value == 0) return value;
  const Format format = format_of(type);
  const int exponent = static_cast<int>(std::bit_cast<std::uint64_t>(value) >> 52 & 0x7FF) - 1023;
  const int last_place = std::clamp(exponent, 1 - format.bias, 128) - format.fraction_bits;
  const double rounder = power_of_two(last_place + 52);  // A sum with it ends at that place.
  const double rounded = std::abs(value) + rounder - rounder;
  return std::copysign(rounded > -lowest_of(type) ? HUGE_VAL : rounded, value);
}

double epsilon_of(tw_dtype type) { return power_of_two(-format_of(type).fraction_bits); }

double smallest_of(tw_dtype type) { return std::ldexp(epsilon_of(type), 1 - format_of(type).bias); }

double lowest_of(tw_dtype type) {
  return type == TW_FLOAT8_E4M3 ? -448
                                : (epsilon_of(type) - 2) * power_of_two(format_of(type).bias);
}

int bytes_of(tw_dtype type) {
  constexpr std::array kBytes{0, 2, 2, 4, 8, 1, 4, 8, 1};
  return kBytes.at(type);
}

std::string name_of(tw_dtype type) {
  constexpr std::array kNames{"absent", "fp16",  "bf16",  "fp32", "fp64",
                              "e4m3",   "int32", "int64", "bool"};
  return kNames.at(type);
}

Array::Array(tw_dtype type, const Shape& shape, Layout layout) : shape_{1, 1, 1, 1} {
  const auto rank = static_cast<int>(shape.size());
  std::ranges::copy(shape, shape_.end() - rank);
  const Index strides = element_strides(type, shape_, layout);
  tensor_.dtype = type;
  tensor_.rank = rank;
  std::ranges::copy(shape, tensor_.shape);
  std::copy(strides.end() - rank, strides.end(), tensor_.strides);

  origin_ = kGuardBytes + (layout == Layout::kMisaligned ? bytes_of(type) : 0);
  std::int64_t after_origin = bytes_of(type);
  for (int axis = 0; axis < 4; ++axis) {
    stride_bytes_.at(axis) = shape_.at(axis) <= 1 ? 0 : strides.at(axis) * bytes_of(type);
    const std::int64_t reach = stride_bytes_.at(axis) * (shape_.at(axis) - 1);
    (reach < 0 ? origin_ : after_origin) += std::abs(reach);
  }
  bytes_.assign(origin_ + after_origin + kGuardBytes, kUntouched);
}

std::size_t Array::offset_of(const Index& index) const {
  return origin_ + index[0] * stride_bytes_[0] + index[1] * stride_bytes_[1] +
         index[2] * stride_bytes_[2] + index[3] * stride_bytes_[3];
}

template <class Source>
void Array::write_row(const Index& index, Source bytes_for) {
  const auto write_as = [&]<class Bits>(Bits) {
    std::byte* const first = &bytes_[offset_of(index)];
    for (std::int64_t c = 0, count = shape_[3], stride = stride_bytes_[3]; c < count; ++c)
      store(first + c * stride, load<Bits>(bytes_for(c)));
  };
  switch (bytes_of(type())) {
    case 1: return write_as(std::uint8_t{});
    case 2: return write_as(std::uint16_t{});
    case 4: return write_as(std::uint32_t{});
    default: return write_as(std::uint64_t{});
  }
}

double Array::get(const Index& index) const {
  const std::byte* source = &bytes_[offset_of(index)];
  switch (type()) {
    case TW_FLOAT32: return load<float>(source);
    case TW_FLOAT64: return load<double>(source);
    case TW_INT32: return load<std::int32_t>(source);
    case TW_INT64: return static_cast<double>(load<std::int64_t>(source));
    case TW_BOOL: return load<std::uint8_t>(source);
    case TW_FLOAT8_E4M3: return e4m3_values()[load<std::uint8_t>(source)];
    default: return values_of(type())[load<std::uint16_t>(source)];
  }
}

void Array::get_row(const Index& index, std::span<double> row) const {
  const auto read_as = [&]<class Bits>(Bits, auto value_of) {
    const std::byte* const first = &bytes_[offset_of(index)];
    for (std::int64_t c = 0, stride = stride_bytes_[3]; c < std::ssize(row); ++c)
      row[c] = value_of(load<Bits>(first + c * stride));
  };
  const auto from = [](const auto& table) {
    return [values = table.data()](unsigned bits) { return values[bits]; };
  };
  switch (type()) {
    case TW_FLOAT8_E4M3: return read_as(std::uint8_t{}, from(e4m3_values()));
    case TW_FLOAT16:
    case TW_BFLOAT16: return read_as(std::uint16_t{}, from(values_of(type())));
    case TW_FLOAT32: return read_as(float{}, std::identity{});
    case TW_FLOAT64: return read_as(double{}, std::identity{});
    default: throw std::logic_error("only floating-point arrays are read by rows");
  }
}

void Array::set(const Index& index, double value) {
  encode(type(), value, &bytes_[offset_of(index)]);
}

void Array::fill(double value) {
  is_random_ = false;
  for_each_row([&](const Index& index) { fill_row(index, value); });
}

void Array::fill_row(const Index& index, double value) {
  std::array<std::byte, sizeof(double)> encoded{};
  encode(type(), value, encoded.data());
  write_row(index, [&](std::int64_t) { return encoded.data(); });
}

void Array::randomise(std::uint64_t seed, double deviation) {
  is_random_ = true;
  const std::byte* pool = normal_pool(type(), deviation).data();
  constexpr std::uint64_t kMultiplier = 0xD1342543DE82EF95U;
  const auto mix = [](std::uint64_t hash, std::int64_t i) {
    hash = (hash + static_cast<std::uint64_t>(i) + 1) * kMultiplier;
    return hash ^ hash >> 29;
  };
  for_each_row([&](const Index& index) {
    const std::uint64_t row = mix(mix(mix(seed, index[0]), index[1]), index[2]);
    write_row(index, [&](std::int64_t column) {
      return pool + (mix(row, column) * kMultiplier >> (64 - kPoolBits)) * 8;
    });
  });
}

void Array::copy_row(const Index& index, const Array& source, const Index& source_index) {
  const std::int64_t width = bytes_of(type());
  const bool contiguous = stride_bytes_[3] == width && source.stride_bytes_[3] == width;
  const std::int64_t run = contiguous ? shape_[3] : 1;
  for (std::int64_t c = 0; c < shape_[3]; c += run) {
    std::memcpy(&bytes_[offset_of(index) + c * stride_bytes_[3]],
                &source.bytes_[source.offset_of(source_index) + c * source.stride_bytes_[3]],
                run * width);
  }
}

tilewise::Tensor Array::upload(tilewise::Device device) {
  if (!*this) return {};
  mirror_ = Buffer(device, bytes_.size());
  mirror_.write(0, bytes_.data(), bytes_.size());
  tensor_.device = device;
  tensor_.data = mirror_.data() + origin_;
  return tensor_;
}

void Array::reload(const Array& other) {
  if (type() != other.type() || shape_ != other.shape_ || stride_bytes_ != other.stride_bytes_)
    throw std::logic_error("an array can be reloaded only from one of its type and layout");
  bytes_ = other.bytes_;
  is_random_ = other.is_random_;
  if (mirror_.data() != nullptr) mirror_.write(0, bytes_.data(), bytes_.size());
}

void Array::download() {
  if (*this) mirror_.read(0, bytes_.data(), bytes_.size());
}

bool Array::is_untouched(const Index& index) const {
  return untouched(std::span(bytes_).subspan(offset_of(index), bytes_of(type())));
}

bool Array::only_elements_changed() const {
  if (!*this) return true;
  if (std::ssize(bytes_) == size() * bytes_of(type()) + 2 * kGuardBytes) {  // It has no gaps.
    return untouched(std::span(bytes_).first(kGuardBytes)) &&
           untouched(std::span(bytes_).last(kGuardBytes));
  }
  std::vector<std::byte> rest = bytes_;
  const int width = bytes_of(type());
  for_each([&](const Index& index) { std::fill_n(&rest[offset_of(index)], width, kUntouched); });
  return untouched(rest);
}

}  // namespace support
