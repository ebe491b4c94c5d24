// Runs one launch: reads its grid and buffers from stdin, and writes the last buffer to stdout.
//
// Each thread is a fibre. A simdgroup runs all the way to the next barrier before another starts,
// in an order that alternates between threadgroups, so a missing barrier gives a wrong result.
// This file is built without AddressSanitizer, which cannot follow a switch of stacks.

#include "runtime.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace emulated {
namespace {

constexpr int LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 16, SHARED_BYTES = 32768;

enum class Wait { barrier, simdgroup, finished };

struct Fibre {
  void* jump[5];
  Position position;
  Wait wait;
  void* site;  // Of the call that it waits in.
  unsigned exchanges;
};

// What the lanes of a simdgroup show each other. There are two, since a lane may be one ahead.
struct Exchange {
  int values[LANES];
  float left[8][8], right[8][8];
};

Fibre fibres[MOST_THREADS], *current;
Exchange exchanges[2];
void *scheduler[5], *buffers[31];
unsigned long shared_bytes;
bool is_first_thread;

void require(bool holds, const char* rule) {
  if (!holds) {
    fprintf(stderr, "%s\n", rule);
    exit(1);
  }
}

__attribute__((noipa)) void jump_to(void** target) {
  __builtin_longjmp(target, 1);
}

__attribute__((noipa)) void switch_stacks(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump_to(to);
}

void pause(Wait wait, void* site) {
  current->wait = wait;
  current->site = site;
  switch_stacks(current->jump, scheduler);
}

void fibre_main() {
  for (;;) {
    pause(Wait::finished, nullptr);
    run_thread(buffers, current->position);
  }
}

__attribute__((noipa)) void start(Fibre& fibre) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fibre_main, 0);
  current = &fibre;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void run_to_barrier(Fibre* lanes) {
  do {
    for (current = lanes; current < lanes + LANES; current++) {
      switch_stacks(scheduler, current->jump);
      is_first_thread = false;
      require(current->site == lanes->site, "the lanes of a simdgroup diverged");
    }
  } while (lanes->wait == Wait::simdgroup);
}

void run_threadgroup(uint3 group, unsigned threads, bool backwards) {
  for (unsigned n = 0; n < threads; n++) {
    fibres[n].position = {{group.x * threads + n, group.y, group.z}, group, n / LANES, n % LANES};
  }
  is_first_thread = true;
  shared_bytes = 0;
  do {
    for (unsigned n = 0; n < threads; n += LANES) {
      run_to_barrier(fibres + (backwards ? threads - LANES - n : n));
    }
    for (unsigned n = 0; n < threads; n += LANES) {
      require(fibres[n].site == fibres->site, "some threads missed a barrier");
    }
  } while (fibres->wait == Wait::barrier);
}

void read(void* memory, size_t bytes) {
  require(fread(memory, 1, bytes, stdin) == bytes, "the input ended early");
}

}  // namespace

void share(void* memory, unsigned long bytes) {
  if (is_first_thread) {
    memset(memory, 0x7F, bytes);  // Huge as an index or a float, and NaN as a half.
    shared_bytes += bytes;
    require(shared_bytes <= SHARED_BYTES, "more threadgroup memory than an Apple GPU has");
  }
}

void threadgroup_barrier() {
  pause(Wait::barrier, __builtin_return_address(0));
}

int sum_of_lanes(int value, bool only_earlier) {
  Exchange& shown = exchanges[current->exchanges++ % 2];
  const int lane = current->position.thread_index_in_simdgroup;
  shown.values[lane] = value;
  pause(Wait::simdgroup, __builtin_return_address(0));
  int sum = 0;
  for (int n = 0; n < (only_earlier ? lane : LANES); n++) sum += shown.values[n];
  return sum;
}

void multiply_accumulate(const float* left, const float* right, float* sums) {
  Exchange& shown = exchanges[current->exchanges++ % 2];
  // The layout that MLX's own matmul relies on. Lane bits 4, 2, 1 give the row; 3, 0 the pair.
  const int lane = current->position.thread_index_in_simdgroup;
  const int row = (lane >> 4) * 4 + (lane >> 1 & 3), column = (lane >> 3 & 1) * 4 + (lane & 1) * 2;
  memcpy(&shown.left[row][column], left, 2 * sizeof(float));
  memcpy(&shown.right[row][column], right, 2 * sizeof(float));
  pause(Wait::simdgroup, __builtin_return_address(0));
  for (int k = 0; k < 8; k++) {
    sums[0] += shown.left[row][k] * shown.right[k][column];
    sums[1] += shown.left[row][k] * shown.right[k][column + 1];
  }
}

}  // namespace emulated

int main() {
  using namespace emulated;
  struct {
    int64_t grid[3], group[3], buffer_count;
  } launch;
  read(&launch, sizeof launch);
  const unsigned threads = launch.group[0];
  require(launch.group[1] * launch.group[2] == 1 && threads % LANES == 0 && threads <= MOST_THREADS,
          "only threadgroups of whole simdgroups along x are emulated");
  require(launch.grid[0] % threads == 0, "the grid cuts a threadgroup short");
  require(launch.grid[0] * launch.grid[1] * launch.grid[2] > 0, "the grid is empty");
  int64_t bytes = 0;
  for (int n = 0; n < launch.buffer_count; n++) {
    read(&bytes, sizeof bytes);
    require(bytes > 0, "a buffer is empty");
    read(buffers[n] = malloc(bytes), bytes);
  }
  for (unsigned n = 0; n < threads; n++) start(fibres[n]);
  unsigned count = 0;
  for (unsigned z = 0; z < launch.grid[2]; z++)
    for (unsigned y = 0; y < launch.grid[1]; y++)
      for (unsigned x = 0; x < launch.grid[0] / threads; x++)
        run_threadgroup({x, y, z}, threads, count++ % 2);
  fwrite(buffers[launch.buffer_count - 1], 1, bytes, stdout);
}
