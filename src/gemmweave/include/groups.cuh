// Rows that lie in groups, one for each expert. See ir/routing.py.
#pragma once

#include <ptx/ptx.cuh>

namespace gw {

// Where each of Count groups ends. One more group, the last, has the rows that are left. Whatever the array holds, no
// group reaches outside the rows.
template <int Count>
struct Ends {
  Tensor<int32> ends;
  int rows;

  GW_DEVICE int operator[](int group) const {
    if (group < 0 || group >= Count) return group < 0 ? 0 : rows;
    const int end = ptx::load_global(ends.address(0, 0, group)).bits;
    return end < 0 ? 0 : end < rows ? end : rows;
  }
};

// The first of Count rising numbers that is above `value`, or Count if none is. number(index) gives each.
template <int Count, class Number>
GW_DEVICE int first_above(int value, Number number) {
  int low = 0, high = Count;
  while (low < high) {
    const int middle = (low + high) / 2;
    number(middle) > value ? high = middle : low = middle + 1;
  }
  return low;
}

// The rows of `table` that `index` names. The table's batch stride holds its number of rows.
template <class T>
struct Gathered {
  const Tensor<T>& table;
  const Tensor<int32>& index;

  GW_DEVICE int index_at(int row) const { return ptx::load_global(index.address(0, row, 0)).bits; }
  GW_DEVICE bool has(int source) const { return u32(source) < u32(table.batch_stride); }

  // The table's row, or -1 for a row of zeros.
  GW_DEVICE int source_of(int row) const {
    const int source = index_at(row);
    return has(source) ? source : -1;
  }
};

}  // namespace gw
