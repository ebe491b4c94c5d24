// out[split, k] = sum_t outer(source_feats[entries[t, k]], target_feats[t]) over one split of the
// rows, for one tap and a square tile of one group. Only pairs that exist are staged. Each
// simdgroup keeps an eighth of the tile in registers.

using namespace sparse3d;
constexpr int SIDE = 32 * STRIPS;
constexpr int DOWN = SIDE / 32, ACROSS = SIDE / 16;  // The fragments of a simdgroup's part.
constexpr int PITCH = SIDE + 4;  // Padded, to spread a column over the memory banks.

threadgroup T staged_sources[DEPTH * PITCH];
threadgroup T staged_targets[DEPTH * PITCH];
threadgroup int sources[LISTS * ROWS];
threadgroup uchar targets[LISTS * ROWS];
threadgroup int counts[LISTS];

const Sizes size = read_sizes(sizes);
const int lane = int(thread_index_in_simdgroup);
const int simd_group_id = int(simdgroup_index_in_threadgroup);
const int worker = 32 * simd_group_id + lane;
const int lane_row = fragment_row(lane);
const int lane_column = fragment_column(lane);
const int part_in = 8 * DOWN * (simd_group_id / 2);
const int part_out = 8 * ACROSS * (simd_group_id % 2);

const int in_tiles = (size.group_in + SIDE - 1) / SIDE;
const int out_tiles = (size.group_out + SIDE - 1) / SIDE;
const int tile = int(threadgroup_position_in_grid.x);
const int tap = int(threadgroup_position_in_grid.y);
const int split = int(threadgroup_position_in_grid.z);
const int group = tile / (in_tiles * out_tiles);
const int tile_in = SIDE * (tile / out_tiles % in_tiles);
const int tile_out = SIDE * (tile % out_tiles);
const int ins = size.group_in - tile_in;
const int outs = size.group_out - tile_out;
const bool has_channels = part_in < ins && part_out < outs;
const long in_width = long(size.groups) * size.group_in;
const long out_width = long(size.groups) * size.group_out;
const long first_in = long(group) * size.group_in + tile_in;
const long first_out = long(group) * size.group_out + tile_out;
const long first_row = size.first_row + split * size.split_rows;
const int rows = min(size.rows - split * size.split_rows, size.split_rows);

Fragment sums[DOWN][ACROSS];
SPARSE3D_UNROLL
for (int m = 0; m < DOWN; m++) {
  SPARSE3D_UNROLL
  for (int n = 0; n < ACROSS; n++) {
    sums[m][n] = fragment_of(0.0f, 0.0f);
  }
}

for (int done = 0; done < rows; done += LISTS * ROWS) {
  const int row = done + simd_group_id * ROWS;
  const int listed = list_pairs(
      entries, (first_row + row) * size.taps + tap, size.taps, rows - row, lane,
      sources + simd_group_id * ROWS, targets + simd_group_id * ROWS);
  if (lane == 0) {
    counts[simd_group_id] = listed;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int list = 0; list < LISTS; list++) {
    const int count = counts[list];
    for (int start = 0; start < count; start += DEPTH) {
      const int depth = min(count - start, int(DEPTH));
      const int channel = 4 * (worker % (SIDE / 4));
      for (int slot = worker / (SIDE / 4); slot < ((depth + 7) & ~7); slot += 4 * THREADS / SIDE) {
        const bool exists = slot < depth;
        const int pair = list * ROWS + start + (exists ? slot : 0);
        const long target = first_row + done + list * ROWS + int(targets[pair]);
        stage_four(
            staged_sources + slot * PITCH + channel, source_feats,
            sources[pair] * in_width + first_in + channel, exists ? ins - channel : 0);
        stage_four(
            staged_targets + slot * PITCH + channel, target_feats,
            target * out_width + first_out + channel, exists ? outs - channel : 0);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);

      for (int k = 0; has_channels && k < depth; k += 8) {
        Fragment right[ACROSS];
        SPARSE3D_UNROLL
        for (int n = 0; n < ACROSS; n++) {
          const int from = (k + lane_row) * PITCH + part_out + 8 * n + lane_column;
          right[n] = fragment_of(
              static_cast<float>(staged_targets[from]),
              static_cast<float>(staged_targets[from + 1]));
        }
        SPARSE3D_UNROLL
        for (int m = 0; m < DOWN; m++) {
          // Read transposed: a row of the fragment is a channel, and a column is a pair.
          const int from = (k + lane_column) * PITCH + part_in + 8 * m + lane_row;
          Fragment left = fragment_of(
              static_cast<float>(staged_sources[from]),
              static_cast<float>(staged_sources[from + PITCH]));
          SPARSE3D_UNROLL
          for (int n = 0; n < ACROSS; n++) {
            simdgroup_multiply_accumulate(sums[m][n], left, right[n], sums[m][n]);
          }
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

SPARSE3D_UNROLL
for (int m = 0; m < DOWN; m++) {
  const int row = part_in + 8 * m + lane_row;
  const long at = ((long(split) * size.taps + tap) * size.group_in + tile_in + row) * out_width;
  SPARSE3D_UNROLL
  for (int n = 0; n < ACROSS; n++) {
    const int column = part_out + 8 * n + lane_column;
    if (row < ins && column < outs) {
      out[at + first_out + column] = sums[m][n].thread_elements()[0];
    }
    if (row < ins && column + 1 < outs) {
      out[at + first_out + column + 1] = sums[m][n].thread_elements()[1];
    }
  }
}
