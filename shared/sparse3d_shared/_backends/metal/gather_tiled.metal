// out[t] = bias + sum_k feats[entries[t, k]] @ weight[k], for ROWS rows and COLUMNS columns of one
// group. For each tap, only the rows that have a neighbour are staged and multiplied, eight at a
// time. Each simdgroup owns STRIPS strips of eight columns, so no two add to the same sum.

using namespace sparse3d;
constexpr int COLUMNS = 8 * STRIPS * SIMDGROUPS;
constexpr int SUM_PITCH = COLUMNS + 2;  // Padded, to spread a column over the memory banks.
constexpr int STAGE_PITCH = DEPTH + 4;

threadgroup float sums[ROWS * SUM_PITCH];
threadgroup T staged[ROWS * STAGE_PITCH];
threadgroup int sources[LISTS * ROWS];
threadgroup uchar targets[LISTS * ROWS];
threadgroup int counts[LISTS];

const Sizes size = read_sizes(sizes);
const int lane = int(thread_index_in_simdgroup);
const int simd_group_id = int(simdgroup_index_in_threadgroup);
const int worker = 32 * simd_group_id + lane;
const int lane_row = fragment_row(lane);
const int lane_column = 8 * STRIPS * simd_group_id + fragment_column(lane);

const int tile_row = ROWS * int(threadgroup_position_in_grid.y);
const int tile_column = COLUMNS * int(threadgroup_position_in_grid.x);
const int group = int(threadgroup_position_in_grid.z);
const int rows = min(size.rows - tile_row, int(ROWS));
const int columns = min(size.group_out - tile_column, int(COLUMNS));
const bool has_columns = 8 * STRIPS * simd_group_id < columns;
const long in_width = long(size.groups) * size.group_in;
const long out_width = long(size.groups) * size.group_out;
const long first_in = long(group) * size.group_in;
const long first_out = long(group) * size.group_out + tile_column;
const long first_entry = long(size.first_row + tile_row) * size.taps;

for (int n = worker; n < ROWS * SUM_PITCH; n += THREADS) {
  sums[n] = 0.0f;
}

for (int first_tap = 0; first_tap < size.taps; first_tap += LISTS) {
  const int lists = min(size.taps - first_tap, int(LISTS));
  for (int list = simd_group_id; list < lists; list += SIMDGROUPS) {
    const int count = list_pairs(
        entries, first_entry + first_tap + list, size.taps, rows, lane,
        sources + list * ROWS, targets + list * ROWS);
    if (lane == 0) {
      counts[list] = count;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int list = 0; list < lists; list++) {
    const int count = counts[list];
    if (count == 0) {
      continue;
    }
    const int tap = size.mirrored != 0 ? size.taps - 1 - first_tap - list : first_tap + list;
    Fragment products[ROWS / 8][STRIPS];
    SPARSE3D_UNROLL
    for (int m = 0; m < ROWS / 8; m++) {
      SPARSE3D_UNROLL
      for (int n = 0; n < STRIPS; n++) {
        products[m][n] = fragment_of(0.0f, 0.0f);
      }
    }

    for (int start = 0; start < size.group_in; start += DEPTH) {
      const int depth = min(size.group_in - start, int(DEPTH));
      const int channel = 4 * (worker % (DEPTH / 4));
      for (int slot = worker / (DEPTH / 4); slot < ((count + 7) & ~7); slot += 4 * THREADS / DEPTH) {
        const long source = slot < count ? sources[list * ROWS + slot] : 0;
        stage_four(
            staged + slot * STAGE_PITCH + channel, feats,
            source * in_width + first_in + start + channel, slot < count ? depth - channel : 0);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);

      for (int k = 0; has_columns && k < depth; k += 8) {
        const long at = (long(tap) * size.group_in + start + k + lane_row) * out_width + first_out;
        const int available = k + lane_row < depth ? columns : 0;
        Fragment right[STRIPS];
        SPARSE3D_UNROLL
        for (int n = 0; n < STRIPS; n++) {
          const int column = lane_column + 8 * n;
          right[n] = fragment_of(
              column < available ? static_cast<float>(weight[at + column]) : 0.0f,
              column + 1 < available ? static_cast<float>(weight[at + column + 1]) : 0.0f);
        }
        SPARSE3D_UNROLL
        for (int m = 0; m < ROWS / 8; m++) {
          if (8 * m < count) {
            const int from = (8 * m + lane_row) * STAGE_PITCH + k + fragment_column(lane);
            Fragment left =
                fragment_of(static_cast<float>(staged[from]), static_cast<float>(staged[from + 1]));
            SPARSE3D_UNROLL
            for (int n = 0; n < STRIPS; n++) {
              simdgroup_multiply_accumulate(products[m][n], left, right[n], products[m][n]);
            }
          }
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    SPARSE3D_UNROLL
    for (int m = 0; m < ROWS / 8; m++) {
      if (8 * m + lane_row < count) {
        const int to = int(targets[list * ROWS + 8 * m + lane_row]) * SUM_PITCH + lane_column;
        SPARSE3D_UNROLL
        for (int n = 0; n < STRIPS; n++) {
          sums[to + 8 * n] += products[m][n].thread_elements()[0];
          sums[to + 8 * n + 1] += products[m][n].thread_elements()[1];
        }
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

for (int n = worker; n < rows * COLUMNS; n += THREADS) {
  const int row = n / COLUMNS;
  const int column = n % COLUMNS;
  if (column < columns) {
    const float sum = sums[row * SUM_PITCH + column] + static_cast<float>(bias[first_out + column]);
    out[(tile_row + row) * out_width + first_out + column] = static_cast<T>(sum);
  }
}
