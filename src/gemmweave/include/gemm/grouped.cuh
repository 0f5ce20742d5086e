// The schedule of a GEMM whose rows lie in groups, each with weights of its own. A group's rows start anywhere, and
// its last tile is cut off at its end. So nothing is padded in memory, and an idle group has no tile.
#pragma once

#include <epilogue/store.cuh>
#include <gemm/stage.cuh>
#include <groups.cuh>

namespace gw {

// Each block lists the groups' ends and first tiles in shared memory, at Plan::group_table.
template <class Plan>
class Grouped : public Raster<Plan> {
  static constexpr int groups = Plan::groups + 1;  // with the rows past the last end

 public:
  static constexpr bool cuts_many_tiles = true;

  GW_DEVICE Grouped(Size size, int depth, const Tensor<int32>& ends)
      : Raster<Plan>(size, depth), ends_{ends, size.rows} {}

  GW_DEVICE void prepare() const {
    ptx::wait_for_earlier_kernels();
    for (int group = ptx::thread_index(); group <= groups; group += Plan::threads) {
      ptx::store_shared(start(group), ends_[group - 1]);
    }
    ptx::sync_block();
    if (warp_index() == 0) {
      if (lane() == 0) ptx::store_shared(first_tile(0), 0);
      scan<groups>([&](int group) { return raster_of(group).count(); },
                   [](int group, int first, int count) { ptx::store_shared(first_tile(group + 1), first + count); });
    }
    ptx::sync_block();
  }

  GW_DEVICE bool has(u32 number) const { return int(this->in_turn(number)) < read(first_tile(groups)); }

  GW_DEVICE Unit unit(u32 number) const {
    const int tile = this->in_turn(number);
    const int group = first_above<groups>(tile, [](int each) { return read(first_tile(each + 1)); });
    Unit unit = raster_of(group).whole(tile - read(first_tile(group)));
    (Plan::swap ? unit.col : unit.row) += read(start(group));
    unit.group = group, unit.end = read(start(group + 1));
    if (has_no_weights(unit)) unit.k_blocks = 1;
    return unit;
  }

  GW_DEVICE int rows_of(const Unit& unit) const { return Plan::swap ? this->rows : unit.end; }
  GW_DEVICE int cols_of(const Unit& unit) const { return Plan::swap ? unit.end : this->cols; }

  // Rows without weights have a product of 0, even where they hold NaN.
  template <class Accumulators, class Multiply>
  GW_DEVICE bool complete(Accumulators& acc, const Unit& unit, int, int, Multiply multiply) const {
    multiply();
    if (has_no_weights(unit)) acc = {};
    return true;
  }

 private:
  // One group's tiles, as if its rows were all.
  struct GroupRaster : Raster<Plan> {
    using Raster<Plan>::Raster;
    using Raster<Plan>::whole;
    GW_DEVICE int count() const { return this->tiles; }
  };

  GW_DEVICE GroupRaster raster_of(int group) const {
    const int rows = read(start(group + 1)) - read(start(group));
    return GroupRaster({rows > 0 ? rows : 0, 1}, this->k);
  }

  static GW_DEVICE bool has_no_weights(const Unit& unit) { return Plan::group_weights && unit.group == Plan::groups; }
  static GW_DEVICE u32 start(int group) { return ptx::shared_base() + Plan::group_table + 4 * group; }
  static GW_DEVICE u32 first_tile(int group) { return start(groups + 1 + group); }
  static GW_DEVICE int read(u32 address) { return ptx::load_shared<int>(address); }

  const Ends<Plan::groups> ends_;
};

// A weight with a matrix for each group, which lie along its batches. Past the last, every kind of copy gives zeros.
template <class Own>
struct GroupFactor : Factor<Own> {
  using Factor<Own>::Factor;

  template <class Schedule>
  static GW_DEVICE Window window(const Schedule& schedule, const Unit& unit, int block) {
    Window at = Factor<Own>::window(schedule, unit, block);
    at.batch = unit.group;
    if (unit.group == Own::groups) at.rows = 0;
    return at;
  }
};

// TMA stores that stop at the group's end.
template <class Own, bool Swapped>
struct RaggedStore : TmaStore<Own, RaggedMap> {
  using TmaStore<Own, RaggedMap>::TmaStore;

  template <int Cols>
  GW_DEVICE void write(Patch<16, Cols> patch, const Values<16, Cols>& values) {
    patch.batch = Swapped ? patch.cols : patch.rows;
    TmaStore<Own, RaggedMap>::write(patch, values);
  }
};

// The schedule of the groups' own weights' gradients. A unit is one tile of one group's, and its K is that group's
// rows. An idle group's units have no k-blocks, and store zeros.
template <class Plan>
class OverGroups : public Raster<Plan> {
 public:
  static constexpr bool has_empty_units = true;

  // `size` has the result's rows and the groups, and `depth` the call's rows.
  GW_DEVICE OverGroups(Size size, int depth, const Tensor<int32>& ends)
      : Raster<Plan>(size, depth), ends_{ends, depth} {}

  GW_DEVICE bool has(u32 number) const { return this->in_turn(number) < this->tiles; }

  GW_DEVICE Unit unit(u32 number) const {
    Unit unit = this->whole(this->in_turn(number));
    unit.start = ends_[unit.batch - 1], unit.end = ends_[unit.batch];
    unit.k_blocks = unit.end > unit.start ? u32(unit.end - unit.start - 1) / Plan::Left::cols + 1 : 0;
    return unit;
  }

  template <class Accumulators, class Multiply>
  GW_DEVICE bool complete(Accumulators&, const Unit&, int, int, Multiply multiply) const {
    multiply();
    return true;
  }

 private:
  const Ends<Plan::groups> ends_;
};

// An operand of that schedule.
template <class Own>
struct RaggedFactor : Factor<Own> {
  using Factor<Own>::Factor;

  template <class Schedule>
  static GW_DEVICE Window window(const Schedule& schedule, const Unit& unit, int block) {
    const Window at = Factor<Own>::window(schedule, unit, block);
    return {Own::Copy::is_tma ? unit.end : 0, at.row, unit.start + at.col, at.rows, unit.end};
  }
};

}  // namespace gw
