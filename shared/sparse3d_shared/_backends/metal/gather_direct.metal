// Gather-multiply for groups too narrow to fill a fragment, such as depthwise ones. Each thread
// sums one element of the output.

using namespace sparse3d;
const Sizes size = read_sizes(sizes);
const int out_width = size.groups * size.group_out;
const int element = int(thread_position_in_grid.x);
if (element >= size.rows * out_width) {
  return;
}
const int column = element % out_width;
const long in_width = long(size.groups) * size.group_in;
const long first_in = long(column / size.group_out) * size.group_in;
const long target = size.first_row + element / out_width;

float sum = 0.0f;
for (int n = 0; n < size.taps; n++) {
  const int source = entries[target * size.taps + n];
  if (source >= 0) {
    const long tap = size.mirrored != 0 ? size.taps - 1 - n : n;
    float product = 0.0f;
    for (int k = 0; k < size.group_in; k++) {
      product += static_cast<float>(feats[source * in_width + first_in + k]) *
          static_cast<float>(weight[(tap * size.group_in + k) * out_width + column]);
    }
    sum += product;
  }
}
out[element] =
    static_cast<T>(finished(sum, sizes, bias, column, residual, target * out_width + column));
