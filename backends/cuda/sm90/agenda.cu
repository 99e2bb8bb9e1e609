#include "cuda/sm90/agenda.hpp"

#include "core/schedule.hpp"
#include "cuda/common/launch.cuh"
#include "cuda/ptx/barrier.cuh"

namespace tw::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kClasses = 64;

__global__ void zero_counter_kernel(unsigned* counter) {
  ptx::start_next_grid();
  *counter = 0;
}

struct ListArguments {
  Problem problem;
  Agenda agenda;
  int tile_rows;
};

struct ListShared {
  unsigned tiles[kClasses];  // How many each class has,
  unsigned next[kClasses];   // and where in the list its next sequence goes.
  unsigned end;
};

// Calls visit(batch, tiles, class) for this thread's share of the sequences. A class is half an
// octave of key counts: a float's exponent, and its first bit after that.
template <class Visit>
TW_DEVICE void for_each_sequence(const ListArguments& arguments, Visit visit) {
  const Problem& problem = arguments.problem;
  for (auto batch = static_cast<int>(threadIdx.x); batch < problem.batch; batch += kThreads) {
    const Sequence sequence = Sequence::of(problem, batch);
    if (is_idle(problem, {batch, 0, 0})) continue;
    const auto keys = static_cast<float>(sequence.keys.size() + 1);
    visit(batch, ceil_div(sequence.query_rows.size(), arguments.tile_rows),
          (bit_cast<int>(keys) - bit_cast<int>(1.0F)) >> 22);
  }
}

// A counting sort, by one block. Only bad offsets give more tiles than there is room for.
__global__ void __launch_bounds__(kThreads)
    list_kernel(const __grid_constant__ ListArguments arguments) {
  ptx::start_next_grid();
  auto& shared = ptx::shared_memory<ListShared>();
  const Agenda& agenda = arguments.agenda;
  const auto room = static_cast<unsigned>(agenda.room);
  const unsigned thread = threadIdx.x;
  if (thread == 0) *agenda.claimed = 0;
  if (thread < kClasses) shared.tiles[thread] = 0;
  __syncthreads();  // The counts are zeros.

  for_each_sequence(arguments, [&](int, int tiles, int kind)
                                   TW_LAMBDA { atomicAdd(&shared.tiles[kind], tiles); });
  __syncthreads();  // They are complete.

  if (thread < kClasses) {
    unsigned longer = 0;
    TW_UNROLL
    for (unsigned kind = 0; kind < kClasses; ++kind)
      longer += kind > thread ? shared.tiles[kind] : 0;
    shared.next[thread] = longer;
    if (thread == 0) shared.end = longer + shared.tiles[0];
  }
  __syncthreads();  // Each class has its place.

  for_each_sequence(arguments, [&](int batch, int tiles, int kind) TW_LAMBDA {
    const unsigned first = atomicAdd(&shared.next[kind], tiles);
    const unsigned end = first < room ? smaller(first + tiles, room) : 0;
    for (unsigned tile = first; tile < end; ++tile)
      agenda.list[tile] = {batch, 1, static_cast<int>(first), tiles};
  });
  for (unsigned tile = smaller(shared.end, room) + thread; tile < room; tile += kThreads)
    agenda.list[tile] = {};
}

}  // namespace

void open_agenda(const Agenda& agenda, const Problem& problem, int tile_rows, void* stream) {
  if (agenda.list == nullptr)
    return cuda::launch_kernel(zero_counter_kernel, agenda.claimed, {1, 1}, stream);
  cuda::launch_kernel(list_kernel, {problem, agenda, tile_rows}, {1, kThreads, sizeof(ListShared)},
                      stream);
}

void load_agenda_kernels() {
  cuda::load_kernel(zero_counter_kernel);
  cuda::load_kernel(list_kernel, sizeof(ListShared));
}

}  // namespace tw::sm90
