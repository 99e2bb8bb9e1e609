// The rows that a wave owns, one to a lane: straight from global memory into operands, and from an
// accumulator straight back.
#pragma once

#include "core/problem.hpp"
#include "hip/accumulator.cuh"

namespace tw::hip {

// A lane's row as the B operands of a GEMM. Unless kResident, there are no registers for it,
// and each use reads it again, from cache.
template <class Element, int kColumns, bool kResident>
class RowOperands {
 public:
  // Only the first `columns` elements are read; the rest are 0.
  TW_DEVICE RowOperands(const Element* row, int columns)
      : first_(row + Matrix::first_chunk() * kChunkColumns),
        columns_(columns - Matrix::first_chunk() * kChunkColumns) {
    if constexpr (kResident) {
      TW_UNROLL
      for (int step = 0; step < kSteps; ++step) operands_[step] = load(step);
    }
  }

  TW_DEVICE Matrix::Operand operator()(int step) const {
    return kResident ? operands_[step] : load(step);
  }

 private:
  static constexpr int kSteps = kColumns / kStepDepth;

  [[nodiscard]] TW_DEVICE Matrix::Operand load(int step) const {
    // Hoisted out of a loop, the addresses would fill the registers that the operands could not.
    const int columns = kResident ? columns_ : isa::opaque(columns_);
    return Matrix::load_operand([&](int c) TW_LAMBDA {
      const int column = step * kStepDepth + c * kChunkColumns;
      const Element* row = column < columns ? first_ : isa::zero_row<Element>();
      return isa::load_chunk(row + column);
    });
  }

  const Element* first_;
  int columns_;
  Matrix::Operand operands_[kResident ? kSteps : 1]{};
};

// Eight elements of any type, from a 16-byte boundary.
template <class T>
struct alignas(Chunk) Elements {
  T at[kChunkColumns];
};

template <class T>
TW_DEVICE Elements<T> load_elements(const T* first) {
  return *reinterpret_cast<const Elements<T>*>(first);
}

// Writes the lane's half of a row of `columns` elements, which are Element or float.
template <class Element, class Fragment>
TW_DEVICE void store_row(Fragment& accumulator, Element* row, int columns) {
  TW_UNROLL
  for (int step = 0; step < Fragment::kSteps; ++step) {
    const int column = step * kStepDepth + Fragment::first_column();
    if (column >= columns) continue;
    if constexpr (std::is_same_v<Element, float>) {
      TW_UNROLL
      for (int part = 0; part < kChunkColumns; part += 4) {
        const int c = step * kChunkColumns + part;
        *reinterpret_cast<Vector<float, 4>*>(row + column + part) = Vector<float, 4>{
            accumulator(0, c), accumulator(0, c + 1), accumulator(0, c + 2), accumulator(0, c + 3)};
      }
    } else {
      *reinterpret_cast<Chunk*>(row + column) =
          accumulator.template rounded<Element, Rounding::kNearestEven>(step);
    }
  }
}

// Which row of a tensor.
struct RowIndex {
  int batch;
  int head;
  int row;
};

// The same into a tensor whose `type` is Element or float.
template <class Element, class Fragment>
TW_DEVICE void store_row(Fragment& accumulator, const View& tensor, DType type, RowIndex at,
                         int columns) {
  if (type == DType::kFloat32) {
    store_row(accumulator, tensor.at<float>(at.batch, at.head, at.row), columns);
  } else {
    store_row(accumulator, tensor.at<Element>(at.batch, at.head, at.row), columns);
  }
}

}  // namespace tw::hip
