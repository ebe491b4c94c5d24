#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace emulated {

struct Position {
  uint3 thread_position_in_grid, threadgroup_position_in_grid;
  unsigned simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
};

// Defined beside the kernel: calls it for one thread.
void run_thread(void** buffers, const Position& position);

// Declares an array to be threadgroup memory.
void share(void* memory, unsigned long bytes);
void threadgroup_barrier();
int sum_of_lanes(int value, bool only_earlier);
void multiply_accumulate(const float* left, const float* right, float* sums);

}  // namespace emulated
