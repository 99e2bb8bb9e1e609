// The oracles' inner loops. Each forms a sum in the type Sum, and beside it, in fp64, the sum of
// its terms' magnitudes. Sum is long double, double or float.
#pragma once

#include <span>

namespace support::reference {

using Span = std::span<const double>;

struct Dot {
  double value = 0;
  double terms = 0;  // The sum of their magnitudes.
};

// The oracle's sums are split for speed. The baseline's, in float, stay in order.
template <class Sum>
Dot dot(Span a, Span b);

// sums += factor * x, and magnitudes += size * |x|.
template <class Sum>
void add_multiple(Sum* sums, double factor, double* magnitudes, double size, Span x);

}  // namespace support::reference
