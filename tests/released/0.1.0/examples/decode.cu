// A decoding loop over a paged cache. One CUDA graph holds a whole step: the lengths grow on the
// device, a model makes each sequence's next token, its key and value are appended, and it attends.
// Between replays the host only hands out pages, and checks the results.

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <tilewise/tilewise.hpp>
#include <vector>

template <>
inline constexpr tw_dtype tilewise::dtype_of<__half> = TW_FLOAT16;

namespace {

constexpr int kBatch = 4;
constexpr std::array<int, kBatch> kPrompts{1, 30, 200, 900};
constexpr int kSteps = 40;
constexpr int kHeads = 8;
constexpr int kKvHeads = 2;
constexpr int kSize = 64;
constexpr int kPageSize = 16;
constexpr int kMaxPages = 64;  // Of one sequence.
constexpr int kPages = 96;     // Of them all.

// ---- A stand-in for a model ----

enum Role : std::uint8_t { kQuery, kKey, kValue };

// An element of a token's projection: noise in [-2, 2), which fp16 holds exactly.
__host__ __device__ float feature(Role role, int sequence, int position, int head, int column) {
  unsigned x = (((position * kBatch + sequence) * kHeads + head) * kSize + column) * 3 + role;
  for (int round = 0; round < 2; ++round) x = (x ^ x >> 15) * 0x9E3779B1U;
  return static_cast<float>(x >> 24) / 64 - 2;
}

__global__ void grow(int* lengths) { ++lengths[threadIdx.x]; }

// A block for each sequence, and a thread for each column.
__global__ void project(Role role, const int* lengths, int heads, __half* rows) {
  const auto b = static_cast<int>(blockIdx.x);
  const auto c = static_cast<int>(threadIdx.x);
  for (int h = 0; h < heads; ++h)
    rows[(b * heads + h) * kSize + c] = __float2half(feature(role, b, lengths[b] - 1, h, c));
}

// What one head of a sequence's last token should get.
std::array<double, kSize> reference(int b, int length, int head) {
  const int kv_head = head / (kHeads / kKvHeads);
  std::array<double, kSize> row{};
  double total = 0;
  for (int j = 0; j < length; ++j) {
    double score = 0;
    for (int c = 0; c < kSize; ++c)
      score += feature(kQuery, b, length - 1, head, c) * feature(kKey, b, j, kv_head, c);
    const double weight = std::exp(score / std::sqrt(kSize));
    total += weight;
    for (int c = 0; c < kSize; ++c) row[c] += weight * feature(kValue, b, j, kv_head, c);
  }
  for (double& element : row) element /= total;
  return row;
}

// ---- Memory ----

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// A Tensor that owns its memory. Its copies wait for the device.
template <class T>
class Array : public tilewise::Tensor {
 public:
  Array(std::initializer_list<std::int64_t> extents)
      : Tensor(static_cast<T*>(nullptr), extents, tilewise::cuda()) {
    check(cudaMalloc(&data, size() * sizeof(T)));
    owner_.reset(data, cudaFree);
  }

  [[nodiscard]] T* get() const { return static_cast<T*>(data); }
  void write(const std::vector<T>& values) const {
    check(cudaMemcpy(data, values.data(), size() * sizeof(T), cudaMemcpyHostToDevice));
  }
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size());
    check(cudaMemcpy(values.data(), data, size() * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  [[nodiscard]] std::size_t size() const { return shape[0] * strides[0]; }

  std::shared_ptr<void> owner_;
};

// Neither the pages nor the table's unused entries need to be initialised.
struct Cache {
  Array<__half> k{kPages, kPageSize, kKvHeads, kSize};
  Array<__half> v{kPages, kPageSize, kKvHeads, kSize};
  Array<int> table{kBatch, kMaxPages};
  Array<int> lengths{kBatch};

  // Makes room for each prompt and this many tokens after it.
  void reserve(int generated) {
    const int before = used_;
    for (int b = 0; b < kBatch; ++b) {
      for (int i = 0; i * kPageSize < kPrompts.at(b) + generated; ++i) {
        if (int& entry = entries_.at(b * kMaxPages + i); entry < 0) entry = used_++;
      }
    }
    if (used_ > kPages) throw std::runtime_error("the cache is full");
    if (used_ != before) table.write(entries_);
  }

 private:
  std::vector<int> entries_ = std::vector<int>(kBatch * kMaxPages, -1);
  int used_ = 0;
};

// ---- Serving ----

// The prompts differ in length, so they go in packed, in one call.
void load_prompts(const tilewise::Context& context, Cache& cache, cudaStream_t stream) {
  std::vector<int> offsets{0};
  std::vector<__half> keys;
  std::vector<__half> values;
  for (int b = 0; b < kBatch; ++b) {
    offsets.push_back(offsets.back() + kPrompts.at(b));
    for (int i = 0; i < kPrompts.at(b) * kKvHeads * kSize; ++i) {
      const auto element = [&](Role role) {
        return __float2half(
            feature(role, b, i / kSize / kKvHeads, i / kSize % kKvHeads, i % kSize));
      };
      keys.push_back(element(kKey));
      values.push_back(element(kValue));
    }
  }
  const Array<__half> k{offsets.back(), kKvHeads, kSize};
  const Array<__half> v{offsets.back(), kKvHeads, kSize};
  const Array<int> starts{kBatch + 1};
  k.write(keys);
  v.write(values);
  starts.write(offsets);
  cache.reserve(0);
  cache.lengths.write({kPrompts.begin(), kPrompts.end()});

  tilewise::AppendOptions options;
  options.page_table = cache.table;
  options.cu_seqlens = starts;
  options.max_seqlen = *std::max_element(kPrompts.begin(), kPrompts.end());
  context.cache_append(k, v, cache.k, cache.v, cache.lengths, options, stream);
  check(cudaStreamSynchronize(stream));
}

void expect_right(const std::vector<__half>& out, int step) {
  for (int row = 0; row < kBatch * kHeads; ++row) {
    const int b = row / kHeads;
    const auto expected = reference(b, kPrompts.at(b) + step, row % kHeads);
    for (int c = 0; c < kSize; ++c) {
      // Two roundings to fp16, of the weights and of the result, on values below 2.
      if (std::abs(__half2float(out[row * kSize + c]) - expected.at(c)) <= 2e-3) continue;
      throw std::runtime_error("sequence " + std::to_string(b) + " is wrong at step " +
                               std::to_string(step));
    }
  }
}

void serve() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const tilewise::Context context(tilewise::cuda());
  context.prepare(stream);
  Cache cache;
  load_prompts(context, cache, stream);

  const Array<__half> q{kBatch, 1, kHeads, kSize};
  const Array<__half> k{kBatch, 1, kKvHeads, kSize};
  const Array<__half> v{kBatch, 1, kKvHeads, kSize};
  const Array<__half> out{kBatch, 1, kHeads, kSize};
  tilewise::AppendOptions appending;
  tilewise::Options options;
  appending.page_table = options.page_table = cache.table;
  options.kv_lengths = cache.lengths;
  // The plan depends on the shapes alone, so it holds for every length that the table has room for.
  const tilewise::Plan plan = context.plan(q, cache.k, cache.v, out, options);
  const Array<int> workspace{static_cast<std::int64_t>(plan.workspace_bytes / sizeof(int) + 1)};

  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  grow<<<1, kBatch, 0, stream>>>(cache.lengths.get());
  project<<<kBatch, kSize, 0, stream>>>(kQuery, cache.lengths.get(), kHeads, q.get());
  project<<<kBatch, kSize, 0, stream>>>(kKey, cache.lengths.get(), kKvHeads, k.get());
  project<<<kBatch, kSize, 0, stream>>>(kValue, cache.lengths.get(), kKvHeads, v.get());
  check(cudaGetLastError());
  context.cache_append(k, v, cache.k, cache.v, cache.lengths, appending, stream);
  context.attention(q, cache.k, cache.v, out, options,
                    {stream, workspace.get(), plan.workspace_bytes});
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t step_graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&step_graph, graph));

  for (int step = 1; step <= kSteps; ++step) {
    cache.reserve(step);
    check(cudaGraphLaunch(step_graph, stream));
    expect_right(out.read(), step);
  }
  std::cout << kSteps << " steps match the reference, by " << plan.kernel << " on "
            << context.device_name() << '\n';

  check(cudaGraphExecDestroy(step_graph));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
}

}  // namespace

int main() try {
  if (tw_device_count(TW_CUDA) == 0) {
    std::cout << "There is no CUDA device that Tilewise can use, so nothing was run.\n";
    return 0;
  }
  serve();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
