// The schedule of a weight's gradient, left.T @ right. K is the call's rows, and is long, while the tiles are few. So
// each tile is Parts items, which share the rows evenly and each store their own sums. An item takes its rows from
// every batch in turn, as one unit for each.
#pragma once

#include <epilogue/store.cuh>
#include <gemm/schedule.cuh>

namespace gw {

template <class Plan, int Parts>
class OverRows : public Raster<Plan> {
 public:
  const u32 batches;

  // `size` has the result's rows, and `depth` the call's.
  GW_DEVICE OverRows(Size size, int depth, u8*) : Raster<Plan>({size.rows, 1}, depth), batches(size.batches) {}

  GW_DEVICE bool has(u32 number) const { return this->in_turn(number / batches) < this->tiles * Parts; }

  // The tiles of one part run together, and so share their operands in L2. A part past the end multiplies zeros once.
  GW_DEVICE Unit unit(u32 number) const {
    const u32 item = this->in_turn(number / batches);
    const int blocks = this->k_blocks(), share = (blocks + Parts - 1) / Parts;
    Unit unit = this->whole(item % this->tiles);
    unit.batch = number % batches, unit.part = item / this->tiles, unit.first_k_block = unit.part * share;
    const int left = blocks - unit.first_k_block;
    unit.k_blocks = left >= share ? share : left > 0 ? left : 1;
    return unit;
  }
};

// An fp32 gradient whose rows come in rounds. Each later round adds to it where it lies, which no warp has to wait for.
// An element has one thread in each round, so the order is fixed.
template <class Store, class Add>
struct RunningStore {
  const Tensor<float>& to;
  int continues;

  template <int Cols>
  GW_DEVICE void write(Patch<16, Cols> patch, const Values<16, Cols>& sums) const {
    continues ? Add(to).write(patch, sums) : Store(to).write(patch, sums);
  }
};

class DirectAdd {
 public:
  GW_DEVICE explicit DirectAdd(const Tensor<float>& to) : to_(to) {}

  template <int Cols>
  GW_DEVICE void write(Patch<16, Cols> patch, const Values<16, Cols>& sums) const {
#pragma unroll
    for (int i = 0; i < sums.count; ++i) {
      const int row = patch.row_of(0, i), col = patch.col_of(i);
      if (row < patch.rows && col < patch.cols) ptx::add_global(to_.address(0, row, col), sums.at[0][i]);
    }
  }

 private:
  const Tensor<float>& to_;
};

}  // namespace gw
