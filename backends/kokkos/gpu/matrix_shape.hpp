// How a team divides its GEMMs on matrix cores: see matrix_gemm.hpp.
#pragma once

namespace tw::kokkos {

struct MatrixShape {
  int streamed_rows;  // Of a panel. A unit that needs more gets its fewest.
  int panel_columns;
  int width = panel_columns;  // The columns of a result that one team computes.
  int own_columns = 0;        // How many are in registers at a time. With 0 the rows are resident.
  int column_parts = 1;       // The warps that share resident rows.
  int row_blocks = 1;         // Of a warp, if the unit allows so many. They share each panel read.
  int parked_terms = 0;  // How many terms of resident rows stay in the scratch, smallest first.
  int threads = 256;
  int teams_per_sm = 256 / threads;  // Which leaves each thread as many registers as it can have.
  bool copies_late = false;  // Whether the next panel's copies start after the scores' GEMMs.
  bool gqa_packed = false;   // Whether each of a lane's rows may have its own head.
};

}  // namespace tw::kokkos
