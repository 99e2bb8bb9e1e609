// Causal attention on the CPU, from C++17.

#include <iostream>
#include <tilewise/tilewise.hpp>
#include <vector>

int main() try {
  // Shapes are (B, S, H, D). With equal scores, row i averages the first i + 1 values.
  const std::vector<float> zeros(4);
  const std::vector<float> v{2, 4, 6, 8};
  std::vector<float> out(4);
  const tilewise::Tensor qk(zeros.data(), {1, 4, 1, 1});

  tilewise::Options options;
  options.causal = true;
  tilewise::Context().attention(qk, qk, {v.data(), {1, 4, 1, 1}}, {out.data(), {1, 4, 1, 1}},
                                options);
  std::cout << out[0] << ' ' << out[1] << ' ' << out[2] << ' ' << out[3] << '\n';  // 2 3 4 5
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
