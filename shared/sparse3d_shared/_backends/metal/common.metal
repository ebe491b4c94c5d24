// What every kernel starts with. The other files are kernel bodies: each front end wraps one in a
// signature that declares its buffers, `T` (their element type), `STRIPS` and the thread's position.

#include <metal_simdgroup>
#include <metal_simdgroup_matrix>
#include <metal_stdlib>

using namespace metal;

#define SPARSE3D_UNROLL _Pragma("clang loop unroll(full)")

namespace sparse3d {

// kernels.py sizes its grids by THREADS and ROWS.
static constant constexpr const int SIMDGROUPS = 8;
static constant constexpr const int THREADS = 32 * SIMDGROUPS;
static constant constexpr const int ROWS = 64;  // Target rows whose pairs make one list.
static constant constexpr const int LISTS = SIMDGROUPS;  // Made at once, one by each.
static constant constexpr const int DEPTH = 32;  // Terms of a sum staged between two barriers.

typedef simdgroup_matrix<float, 8, 8> Fragment;

// A launch covers `rows` target rows from `first_row` on. Weights are (taps, group_in, out_width).
struct Sizes {
  int first_row, rows, taps, groups, group_in, group_out, mirrored, split_rows;
};

// Buffer types are deduced, because sizes and features are in different address spaces.
template <typename Buffer>
inline Sizes read_sizes(Buffer values) {
  return Sizes{
      values[0], values[1], values[2], values[3], values[4], values[5], values[6], values[7]};
}

// The fields of Fusion in kernels.py, which follow a gather's sizes.
struct Fusion {
  int more_channels, has_bias, has_residual, activation;
  float negative_slope;
};

template <typename Buffer>
inline Fusion read_fusion(Buffer values) {
  return Fusion{values[8], values[9], values[10], values[11], as_type<float>(values[12])};
}

// A gather's last step, for one element. Activations are numbered as in kernels.py.
template <typename Buffer, typename Bias, typename Residual>
inline float finished(
    float sum, Buffer sizes, Bias bias, long column, Residual residual, long element) {
  const Fusion fusion = read_fusion(sizes);
  if (fusion.has_bias != 0) {
    sum += static_cast<float>(bias[column]);
  }
  if (fusion.has_residual != 0) {
    sum += static_cast<float>(residual[element]);
  }
  switch (fusion.activation) {
    case 1:
      return sum < 0.0f ? 0.0f : sum;
    case 2:
      return sum < 0.0f ? sum * fusion.negative_slope : sum;
    case 3:
      return sum / (1.0f + precise::exp(-sum));
    default:
      return sum;
  }
}

// A lane holds two adjacent elements of a fragment, in this row and from this column on.
inline int fragment_row(int lane) {
  return ((lane / 4) & 4) + (lane / 2) % 4;
}

inline int fragment_column(int lane) {
  return ((lane / 4) & 2) * 2 + (lane % 2) * 2;
}

inline Fragment fragment_of(float first, float second) {
  Fragment made;
  made.thread_elements()[0] = first;
  made.thread_elements()[1] = second;
  return made;
}

// One simdgroup lists, in order, which of `rows` rows (ROWS at most) have a neighbour at a tap.
// Their entries are `taps` apart. Returns how many do.
template <typename Buffer>
inline int list_pairs(
    Buffer entries,
    long first_entry,
    int taps,
    int rows,
    int lane,
    threadgroup int* sources,
    threadgroup uchar* targets) {
  int count = 0;
  for (int start = 0; start < ROWS; start += 32) {
    const int row = start + lane;
    const int source = row < rows ? entries[first_entry + row * taps] : -1;
    const int present = source >= 0 ? 1 : 0;
    const int slot = count + simd_prefix_exclusive_sum(present);
    if (source >= 0) {
      sources[slot] = source;
      targets[slot] = static_cast<uchar>(row);
    }
    count += simd_sum(present);
  }
  return count;
}

// Copies four values, of which only the first `available` exist. The others become zeros.
template <typename T, typename Buffer>
inline void stage_four(threadgroup T* staged, Buffer values, long first, int available) {
  if (available >= 4) {
    SPARSE3D_UNROLL
    for (int n = 0; n < 4; n++) {
      staged[n] = static_cast<T>(values[first + n]);
    }
  } else {
    SPARSE3D_UNROLL
    for (int n = 0; n < 4; n++) {
      staged[n] = n < available ? static_cast<T>(values[first + n]) : static_cast<T>(0.0f);
    }
  }
}

}  // namespace sparse3d
