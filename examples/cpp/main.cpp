// Causal attention and its gradients on the CPU, from C++17.

#include <iostream>
#include <tilewise/tilewise.hpp>
#include <vector>

int main() try {
  // Shapes are (B, S, H, D). With equal scores, row i averages the first i + 1 values.
  const std::vector<float> zeros(4);
  const std::vector<float> v{2, 4, 6, 8};
  std::vector<float> out(4);
  std::vector<float> lse(4);
  const auto tensor = [](auto& rows) { return tilewise::Tensor(rows.data(), {1, 4, 1, 1}); };
  const tilewise::Tensor qk = tensor(zeros);

  const tilewise::Context context;
  tilewise::Options options;
  options.causal = true;
  options.lse = {lse.data(), {1, 1, 4}};
  context.attention(qk, qk, tensor(v), tensor(out), options);
  std::cout << out[0] << ' ' << out[1] << ' ' << out[2] << ' ' << out[3] << '\n';  // 2 3 4 5

  // Given the gradient of a loss with respect to out, here 2, 4, 6, 8 again, those of the inputs.
  std::vector<float> d_q(4);
  std::vector<float> d_k(4);
  std::vector<float> d_v(4);
  const tilewise::Gradients gradients{tensor(v), tensor(d_q), tensor(d_k), tensor(d_v)};
  const tilewise::Plan plan =
      context.plan_backward(qk, qk, tensor(v), tensor(out), gradients, options);
  std::vector<char> workspace(plan.workspace_bytes);
  context.attention_backward(qk, qk, tensor(v), tensor(out), gradients, options,
                             {nullptr, workspace.data(), workspace.size()});
  std::cout << d_v[0] << ' ' << d_v[1] << ' ' << d_v[2] << ' ' << d_v[3] << '\n';  // 8 6 4 2

  // The same tokens as two documents, which do not see each other.
  const std::vector<std::int32_t> documents{0, 0, 1, 1};
  const std::int64_t size = tilewise::BlockMask::size(4, 4);
  std::vector<std::int32_t> buffer(size);
  const tilewise::BlockMask mask{{buffer.data(), {1, 1, size}}, 4, 4};
  tilewise::MaskSource source;
  source.q_segments = source.kv_segments = {documents.data(), {4}};
  context.build_block_mask(mask, source);
  mask.add_to(options);
  context.attention(qk, qk, tensor(v), tensor(out), options);
  std::cout << out[0] << ' ' << out[1] << ' ' << out[2] << ' ' << out[3] << '\n';  // 2 3 6 7
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
