// out[t] = finished(sum_k feats[entries[t, k]] @ weight[k]), for ROWS rows and COLUMNS columns of one
// group. For each tap, only the rows that have a neighbour are staged and multiplied, eight at a
// time. The products then pass through threadgroup memory to the threads that hold their rows' sums.

using namespace sparse3d;
constexpr int COLUMNS = 32 * STRIPS;
constexpr int HELD = ROWS * COLUMNS / THREADS;  // Adjacent sums of one row, in a thread's registers.
// A simdgroup multiplies STRIPS strips of eight columns, in every second block of eight pairs.
constexpr int BLOCKS = ROWS / 16;
constexpr int STAGE_PITCH = DEPTH + 4;  // Padded, to spread a column over the memory banks.
constexpr int PRODUCT_PITCH = COLUMNS + 4;

// Features and products take turns here, since less memory lets a core run more tiles at once.
threadgroup float scratch[ROWS * PRODUCT_PITCH];
threadgroup int sources[LISTS * ROWS];
threadgroup uchar targets[LISTS * ROWS];
threadgroup int counts[LISTS];

const Sizes size = read_sizes(sizes);
const int more_channels = read_fusion(sizes).more_channels;
const int lane = int(thread_index_in_simdgroup);
const int simd_group_id = int(simdgroup_index_in_threadgroup);
const int worker = 32 * simd_group_id + lane;
const int lane_row = fragment_row(lane);
const int first_pair = 8 * (simd_group_id / 4);
const int first_column = 8 * STRIPS * (simd_group_id % 4);
const int lane_column = first_column + fragment_column(lane);
const int held_row = worker / (COLUMNS / HELD);
const int held_column = HELD * (worker % (COLUMNS / HELD));

const int tile_row = ROWS * int(threadgroup_position_in_grid.y);
const int tile_column = COLUMNS * int(threadgroup_position_in_grid.x);
const int group = int(threadgroup_position_in_grid.z);
const int rows = min(size.rows - tile_row, int(ROWS));
const int columns = min(size.group_out - tile_column, int(COLUMNS));
// Of a row's channels, `feats` has these, and `more_feats` has the rest.
const long feats_width = long(size.groups) * size.group_in - more_channels;
const long out_width = long(size.groups) * size.group_out;
const long first_in = long(group) * size.group_in;
const long first_out = long(group) * size.group_out + tile_column;
const long first_entry = long(size.first_row + tile_row) * size.taps;

float sums[HELD];
SPARSE3D_UNROLL
for (int n = 0; n < HELD; n++) {
  sums[n] = 0.0f;
}

for (int first_tap = 0; first_tap < size.taps; first_tap += LISTS) {
  const int lists = min(size.taps - first_tap, int(LISTS));
  if (simd_group_id < lists) {
    const int listed = list_pairs(
        entries, first_entry + first_tap + simd_group_id, size.taps, rows, lane,
        sources + simd_group_id * ROWS, targets + simd_group_id * ROWS);
    if (lane == 0) {
      counts[simd_group_id] = listed;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int list = 0; list < lists; list++) {
    const int count = counts[list];
    if (count == 0) {
      continue;
    }
    const int tap = size.mirrored != 0 ? size.taps - 1 - first_tap - list : first_tap + list;
    const bool has_work = first_column < columns && first_pair < count;
    Fragment products[BLOCKS][STRIPS];
    SPARSE3D_UNROLL
    for (int m = 0; m < BLOCKS; m++) {
      SPARSE3D_UNROLL
      for (int n = 0; n < STRIPS; n++) {
        products[m][n] = fragment_of(0.0f, 0.0f);
      }
    }

    for (int start = 0; start < size.group_in; start += DEPTH) {
      const int depth = min(size.group_in - start, int(DEPTH));
      const int channel = 4 * (worker % (DEPTH / 4));
      const long column = first_in + start + channel;
      for (int slot = worker / (DEPTH / 4); slot < ((count + 7) & ~7); slot += 4 * THREADS / DEPTH) {
        const long source = slot < count ? sources[list * ROWS + slot] : 0;
        const int available = slot < count ? depth - channel : 0;
        threadgroup float* staged = scratch + slot * STAGE_PITCH + channel;
        if (column < feats_width) {
          stage_four(staged, feats, source * feats_width + column, available);
        } else {
          stage_four(staged, more_feats, source * more_channels + column - feats_width, available);
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);

      for (int k = 0; has_work && k < depth; k += 8) {
        const long at = (long(tap) * size.group_in + start + k + lane_row) * out_width + first_out;
        const int available = k + lane_row < depth ? columns : 0;
        Fragment right[STRIPS];
        SPARSE3D_UNROLL
        for (int n = 0; n < STRIPS; n++) {
          const int first = lane_column + 8 * n;
          right[n] = fragment_of(
              first < available ? static_cast<float>(weight[at + first]) : 0.0f,
              first + 1 < available ? static_cast<float>(weight[at + first + 1]) : 0.0f);
        }
        SPARSE3D_UNROLL
        for (int m = 0; m < BLOCKS; m++) {
          const int pair = first_pair + 16 * m;
          if (pair < count) {
            const int from = (pair + lane_row) * STAGE_PITCH + k + fragment_column(lane);
            Fragment left = fragment_of(scratch[from], scratch[from + 1]);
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
    for (int m = 0; m < BLOCKS; m++) {
      const int pair = first_pair + 16 * m + lane_row;
      if (pair < count) {
        const int to = int(targets[list * ROWS + pair]) * PRODUCT_PITCH + lane_column;
        SPARSE3D_UNROLL
        for (int n = 0; n < STRIPS; n++) {
          scratch[to + 8 * n] = products[m][n].thread_elements()[0];
          scratch[to + 8 * n + 1] = products[m][n].thread_elements()[1];
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (held_row < rows && entries[first_entry + held_row * size.taps + first_tap + list] >= 0) {
      SPARSE3D_UNROLL
      for (int n = 0; n < HELD; n++) {
        sums[n] += scratch[held_row * PRODUCT_PITCH + held_column + n];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

const long first_element = (tile_row + held_row) * out_width + first_out;
SPARSE3D_UNROLL
for (int n = 0; n < HELD; n++) {
  const int column = held_column + n;
  if (held_row < rows && column < columns) {
    const long element = first_element + column;
    out[element] = static_cast<T>(finished(
        sums[n], sizes, bias, first_out + column, residual, size.first_row * out_width + element));
  }
}
