// A decoder whose cache grows by a token at every step.

#include <iostream>
#include <tilewise/tilewise.hpp>
#include <vector>

int main() try {
  constexpr int kHeads = 8;
  constexpr int kKvHeads = 2;
  constexpr int kHeadSize = 64;
  constexpr std::size_t kTokenSize = std::size_t{kKvHeads} * kHeadSize;
  const tilewise::Context context;
  tilewise::Workspace workspace;
  std::vector<float> keys;
  std::vector<float> values;
  const std::vector<float> q(std::size_t{kHeads} * kHeadSize, 1);
  std::vector<float> out(q.size());

  for (int length = 1; length <= 1001; ++length) {
    keys.insert(keys.end(), kTokenSize, 0);  // A model's projections would go here.
    values.insert(values.end(), kTokenSize, static_cast<float>(length));
    context.attention({q.data(), {1, 1, kHeads, kHeadSize}},
                      {keys.data(), {1, length, kKvHeads, kHeadSize}},
                      {values.data(), {1, length, kKvHeads, kHeadSize}},
                      {out.data(), {1, 1, kHeads, kHeadSize}}, {}, workspace);
  }
  std::cout << "The mean of 1 to 1001 is " << out[0] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
