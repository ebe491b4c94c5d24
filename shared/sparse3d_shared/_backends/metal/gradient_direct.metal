// The weight gradient for groups too narrow to fill a fragment, such as depthwise ones. Each thread
// sums one element of the weight over one split of the rows.

using namespace sparse3d;
const Sizes size = read_sizes(sizes);
const int out_width = size.groups * size.group_out;
const int tap_elements = size.group_in * out_width;
const int element = int(thread_position_in_grid.x);
if (element >= size.taps * tap_elements) {
  return;
}
const int split = int(thread_position_in_grid.y);
const int tap = element / tap_elements;
const int column = element % out_width;
const long in_width = long(size.groups) * size.group_in;
const long channel =
    long(column / size.group_out) * size.group_in + element % tap_elements / out_width;
const long first_row = size.first_row + split * size.split_rows;
const int rows = min(size.rows - split * size.split_rows, size.split_rows);

float sum = 0.0f;
for (long target = first_row; target < first_row + rows; target++) {
  const int source = entries[target * size.taps + tap];
  if (source >= 0) {
    sum += static_cast<float>(source_feats[source * in_width + channel]) *
        static_cast<float>(target_feats[target * out_width + column]);
  }
}
out[long(split) * size.taps * tap_elements + element] = sum;
