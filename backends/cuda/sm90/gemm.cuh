// The two shapes of wgmma GEMM that the sm_90 kernels are built from.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/warpgroup.cuh"
#include "cuda/tile/shared_tile.hpp"

namespace tw::sm90 {

// The part of a tile that starts at this row, and at this column of a whole panel.
template <class Tile>
TW_DEVICE ptx::Descriptor operand(const Tile& tile, int row = 0, int column = 0) {
  return {ptx::shared_address(&tile) + row * cuda::kPanelRowBytes +
              column / Tile::kPanelColumns * Tile::kPanelBytes,
          Tile::kPanelBytes};
}

// Issues and commits C = A B^T, as for S and dP. A stays in shared memory, and B streams past.
template <class C, class A, class B>
TW_DEVICE void issue_nt(C& c, const A& a_tile, int a_row, const B& b_tile) {
  const ptx::Descriptor a = operand(a_tile, a_row).unhoisted();
  const ptx::Descriptor b = operand(b_tile);
  ptx::wgmma_fence();
  TW_UNROLL
  for (int step = 0; step < A::kColumns / 16; ++step) {
    ptx::wgmma<typename A::Element, false>(c.blocks[0], a.at(A::offset(0, 2 * step)),
                                           b.at(B::offset(0, 2 * step)), step > 0);
  }
  ptx::wgmma_commit();
}

// The same with A in registers.
template <class C, int kSteps, class B>
TW_DEVICE void issue_nt(C& c, ptx::Matrices (&a)[kSteps], const B& b_tile) {
  const ptx::Descriptor b = operand(b_tile);
  ptx::pin(a);
  ptx::wgmma_fence();
  TW_UNROLL
  for (int step = 0; step < kSteps; ++step)
    ptx::wgmma<typename B::Element, false>(c.blocks[0], a[step], b.at(B::offset(0, 2 * step)),
                                           step > 0);
  ptx::wgmma_commit();
}

// A warpgroup's 64 rows of a tile, from `first_row` on, become an A operand.
template <int kSteps, class Tile>
TW_DEVICE void load_operand(ptx::Matrices (&a)[kSteps], const Tile& tile, int first_row = 0) {
  const std::uint32_t block = warp_block(tile) + first_row * cuda::kPanelRowBytes;
  TW_UNROLL
  for (int step = 0; step < kSteps; ++step)
    a[step] = ptx::load_matrices(Tile::step(block, 0, 2 * step));
}

// The same for a tile that is released before any GEMM has used the operand. An mbarrier arrival
// overtakes an ldmatrix that is queued behind global stores, so without the fence TMA could refill
// the tile first.
template <int kSteps, class Tile>
TW_DEVICE void take_operand(ptx::Matrices (&a)[kSteps], const Tile& tile, int first_row = 0) {
  load_operand(a, tile, first_row);
  ptx::fence_async_proxy();
  __syncwarp();
}

// Issues C += A B with A in registers, as for O, dV, dK and dQ. The caller fences and commits.
template <class C, int kSteps, class B>
TW_DEVICE void issue_nn(C& c, const ptx::Matrices (&a)[kSteps], const B& b_tile) {
  const ptx::Descriptor b = operand(b_tile);
  TW_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma<typename B::Element, true>(c.blocks[0], a[step], b.at(B::offset(16 * step, 0)),
                                          true);
  }
}

// Issues two GEMMs with A in registers as one group, from fence to commit, as for dV and dK.
template <class C, int kSteps, class B>
TW_DEVICE void issue_two_nn(C& c0, ptx::Matrices (&a0)[kSteps], const B& b0, C& c1,
                            ptx::Matrices (&a1)[kSteps], const B& b1) {
  ptx::pin(a0);
  ptx::pin(a1);
  ptx::pin(c0.blocks[0]);
  ptx::pin(c1.blocks[0]);
  ptx::wgmma_fence();
  issue_nn(c0, a0, b0);
  issue_nn(c1, a1, b1);
  ptx::wgmma_commit();
}

// C += A B with A in registers, from fence to wait.
template <class C, int kSteps, class B>
TW_DEVICE void gemm_nn(C& c, ptx::Matrices (&a)[kSteps], const B& b_tile) {
  ptx::pin(a);
  ptx::pin(c.blocks[0]);
  ptx::wgmma_fence();
  issue_nn(c, a, b_tile);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(c.blocks[0]);
}

// An accumulator becomes an A operand.
template <class Element, class Source, int kSteps>
TW_DEVICE void round_into(ptx::Matrices (&rounded)[kSteps], const Source& source) {
  TW_UNROLL
  for (int i = 0; i < kSteps; ++i) rounded[i] = source.template packed<Element>(0, i);
}

}  // namespace tw::sm90
