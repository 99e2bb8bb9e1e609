// Stands for a host program, such as PyTorch, that uses the same OpenMP runtime as Tilewise.

extern "C" [[gnu::visibility("default")]] void in_parallel_region(void (*body)()) {
#pragma omp parallel
  body();
}
