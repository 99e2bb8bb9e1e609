// What a kernel can ask of the model. replacements/ spells these as CUDA and backends/cuda/ptx do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/numbers.hpp"

struct CUtensorMap;

namespace sim::nvidia {

using Address = std::uint32_t;  // In shared memory.

struct Index {
  unsigned x = 1, y = 1, z = 1;
};

struct Position {
  Index thread, block, block_size, grid_size;
  int lane = 0;
};

// The position of the running thread.
inline constinit Position position;

// ---- The lanes of a warp together (exchange.cpp) ----

void sync_warp(unsigned mask);
bool elect();
std::uint64_t shuffle(unsigned mask, std::uint64_t value, unsigned source_lane);
unsigned ballot(unsigned mask, bool flag);
void load_matrices(std::uint32_t (&pairs)[4], Address row, bool transposed);
void store_matrices(const std::uint32_t (&pairs)[4], Address row);
void set_registers(int count);

// ---- Memory (accesses.cpp) ----

void* shared_memory(std::size_t bytes);
Address shared_address(const void* pointer);
void load_shared(void* value, Address source, int bytes);
void store_shared(Address destination, const void* value, int bytes);
void check_alignment(const void* global, int bytes);
void fence_async_proxy();

// ---- Waiting (barriers.cpp) ----

// As a default argument, this is the place of the call in the source.
struct Place {
  std::string_view file;
  int line;

  Place(const char* in = __builtin_FILE(), int at = __builtin_LINE()) : file(in), line(at) {}
  bool operator==(const Place&) const = default;
};

void sync_threads();
// If the barrier is `aligned` at a place, every warp that waits with this one must be there too.
void named_barrier(int id, int threads, bool waits, std::optional<Place> aligned = {});
void mbarrier_init(Address barrier, int arrivals);
void mbarrier_arrive(Address barrier, int expected_bytes);
void mbarrier_wait(Address barrier, unsigned parity);
void wait_for_count(const unsigned* counter, unsigned value);
void wait_for_previous_grid();

// ---- Asynchronous copies (copies.cpp) ----

void copy_async(Address destination, const void* chunk);
void commit_copies();
void wait_for_copies(int still_in_flight);
void arrive_after_copies(Address barrier);

// The coordinates of a TMA box's first element.
struct BoxCoord {
  int at[4];
};

void tma_load(Address destination, const CUtensorMap& map, BoxCoord coord, Address barrier);
void tma_store(const CUtensorMap& map, BoxCoord coord, Address source);
void bulk_load(Address destination, const void* source, int bytes, Address barrier);
void bulk_store(void* destination, Address source, int bytes, bool adds);
void commit_stores();
void wait_for_stores(int still_in_flight, bool only_reads);

// ---- Tensor cores (tensor_cores.cpp) ----

void mma(tw::DType type, float* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1);

// What all the threads of a warpgroup must agree on.
struct Wgmma {
  tw::DType type;
  int columns;
  std::uint64_t a;  // A descriptor, unless A is in registers.
  std::uint64_t b;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;

  bool operator==(const Wgmma&) const = default;
};

void wgmma(const Wgmma& operands, float* d, const std::uint32_t* a_registers);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int still_running);

}  // namespace sim::nvidia
