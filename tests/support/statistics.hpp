// The RMS and bias checks, which docs/semantics.md derives.
//
// A worst-case bound lets every rounding error have the same sign. That is true of any input, but
// over a long row it is far larger than the result. On random inputs the errors add in quadrature
// and have no preferred sign, and these checks hold a kernel to that.
#pragma once

#include <string>
#include <vector>

#include "support/oracle.hpp"
#include "support/sums.hpp"

namespace support::reference {

// The squared norm of the error that rounding may leave in one row of a result.
struct Noise {
  double total = 0;
  double systematic = 0;  // The part of it that may have the same sign in every row.

  Noise& operator+=(Noise other) { return *this = *this + other; }
  friend Noise operator+(Noise a, Noise b) {
    return {a.total + b.total, a.systematic + b.systematic};
  }
  friend Noise operator*(Noise noise, double factor) {
    return {noise.total * factor, noise.systematic * factor};
  }
};

inline double square(double x) { return x * x; }

// Whether the operands are independent normal values, as the checks assume.
bool has_random_operands(const Attention& attention);

// The errors of one output tensor. Each row counts in inverse proportion to its noise, so that the
// small outputs of long rows matter as much as the large outputs of short ones.
class ErrorStatistics {
 public:
  explicit ErrorStatistics(tw_dtype stored_as) : type_(stored_as) {}

  // `noise` leaves out the rounding of the result to its own type.
  void add_row(Span found, Span exact, Noise noise);
  // Adds the margins of both checks to `accuracy`, and a violation unless it has one.
  void judge(const std::string& tensor, Accuracy& accuracy) const;

 private:
  // Sums over a row's elements, divided by its noise.
  struct Row {
    double squared_error;
    double squared_value;
    double error_times_value;
    double systematic_times_value;
  };

  tw_dtype type_;
  std::vector<Row> rows_;
  double elements_ = 0;
};

}  // namespace support::reference
