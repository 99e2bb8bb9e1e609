#include "runtime/lengths.hpp"

#include <vector>

#include "core/error.hpp"

namespace tw {
namespace {

using Values = std::vector<int>;

class LengthChecker {
 public:
  LengthChecker(const Problem& problem, const Platform& platform, const Launch& launch)
      : batch_(problem.batch), platform_(platform), launch_(launch) {}

  // How many rows each sequence owns.
  [[nodiscard]] Values owned(const char* side, const Packing& packing, int longest) const {
    Values sizes(batch_, longest);
    if (!packing.starts) return sizes;
    const Values starts = read(packing.starts, batch_ + 1);
    for (int b = 0; b <= batch_; ++b) {
      const int least = b == 0 ? 0 : starts[b - 1];
      if (starts[b] < least || starts[b] > packing.rows) {
        reject("cu_seqlens_", side, "[", b, "] is ", starts[b], "; expected ", least, " to ",
               packing.rows);
      }
      if (b == 0) continue;
      sizes[b - 1] = starts[b] - least;
      if (sizes[b - 1] > longest) {
        reject("cu_seqlens_", side, " gives sequence ", b - 1, " ", sizes[b - 1],
               " rows; expected at most max_seqlen_", side, " = ", longest);
      }
    }
    return sizes;
  }

  // The array's values, which may not pass the limits; or the limits, if it is absent.
  Values up_to(const char* name, const View& view, const Values& limits) const {
    if (!view) return limits;
    Values values = read(view, batch_);
    for (int b = 0; b < batch_; ++b) {
      if (values[b] < 0 || values[b] > limits[b])
        reject(name, "[", b, "] is ", values[b], "; expected 0 to ", limits[b]);
    }
    return values;
  }

 private:
  [[nodiscard]] Values read(const View& view, int count) const {
    Values values(count);
    const int run = view.batch_stride == 1 ? count : 1;
    for (int b = 0; b < count; b += run)
      platform_.read(launch_.device, launch_.stream, view.at<int>(b), &values[b],
                     run * sizeof(int));
    return values;
  }

  int batch_;
  const Platform& platform_;
  const Launch& launch_;
};

}  // namespace

void check_lengths(const Problem& problem, const Platform& platform, const Launch& launch) {
  const LengthChecker check(problem, platform, launch);
  check.up_to("q_lengths", problem.q_lengths,
              check.owned("q", problem.packed_queries, problem.queries));
  const Values kv_lengths = check.up_to("kv_lengths", problem.kv_lengths,
                                        check.owned("k", problem.packed_keys, problem.keys));
  check.up_to("kv_starts", problem.kv_starts, kv_lengths);
}

}  // namespace tw
