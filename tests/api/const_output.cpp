// Only compiled, to see the warning: see CMakeLists.txt.

#include <tilewise/tilewise.hpp>
#include <vector>

void attend_into(const tilewise::Tensor& x, const std::vector<float>& out) {
  tilewise::Context().attention(x, x, x, {out.data(), {1, 4, 1, 8}});
}
