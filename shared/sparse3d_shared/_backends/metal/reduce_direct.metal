// The sum or max of the rows that a RowMap lists for each target, or 0 if it lists none. Each thread
// reduces one element of the output. The grid's y axis counts blocks of rows.

const int rows = sizes[0], block_rows = sizes[1], channels = sizes[2];
const bool is_max = sizes[3] != 0, is_tied = sizes[4] != 0, is_weighted = sizes[5] != 0;
const int row_in_block = int(thread_position_in_grid.x) / channels;
const int channel = int(thread_position_in_grid.x) % channels;
const long target = long(thread_position_in_grid.y) * block_rows + row_in_block;
if (row_in_block >= block_rows || target >= rows) {
  return;
}
const long element = target * channels + channel;
const long first = starts[target], end = starts[target + 1];
const float ours = is_tied ? static_cast<float>(target_side[element]) : 0.0f;

float result = 0.0f;
for (long entry = first; entry < end; entry++) {
  const long from = long(sources[entry]) * channels + channel;
  const float value = static_cast<float>(feats[from]);
  if (is_max) {
    result = entry == first || value > result || isnan(value) ? value : result;
  } else if (!is_tied || static_cast<float>(source_side[from]) == ours) {
    result += is_weighted ? value * as_type<float>(weight_bits[entry]) : value;
  }
}
out[element] = static_cast<T>(result);
