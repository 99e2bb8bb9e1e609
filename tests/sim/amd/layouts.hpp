// Where the matrix instructions keep their elements, after AMD's Matrix Instruction Calculator.
// This shares nothing with backends/hip/matrix.cuh, which it is there to check.
//
// D (kSize x kSize) += A (kSize x kDepth) B (kDepth x kSize). Take a lane l, with i = l % kSize and
// group = l / kSize. Its 16-bit element e is A[i][depth(group, e)], or B[depth(group, e)][i], and
// its accumulator register r is D[row(group, r)][i]. bf16 is laid out as fp16 is.
#pragma once

namespace sim::amd {

// v_mfma_f32_32x32x8, on CDNA2 and CDNA3.
struct CdnaLayout {
  static constexpr int kLanes = 64, kSize = 32, kDepth = 8, kElements = 4;
  static constexpr int depth(int group, int e) { return 4 * group + e; }
  static constexpr int row(int group, int r) { return 8 * (r / 4) + 4 * group + r % 4; }
};

// v_wmma_f32_16x16x16 on RDNA3, where the two groups must hold the same operands.
struct Rdna3Layout {
  static constexpr int kLanes = 32, kSize = 16, kDepth = 16, kElements = 16;
  static constexpr int depth(int /*group*/, int e) { return e; }
  static constexpr int row(int group, int r) { return 2 * r + group; }
};

// v_wmma_f32_16x16x16 on RDNA4.
struct Rdna4Layout {
  static constexpr int kLanes = 32, kSize = 16, kDepth = 16, kElements = 8;
  static constexpr int depth(int group, int e) { return 8 * (e / 4) + 4 * group + e % 4; }
  static constexpr int row(int group, int r) { return 8 * group + r; }
};

}  // namespace sim::amd
