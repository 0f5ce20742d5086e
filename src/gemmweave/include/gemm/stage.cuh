// One stage of a GEMM's ring: a block of K of every operand.
#pragma once

#include <copy.cuh>
#include <gemm/order.cuh>
#include <ring.cuh>

namespace gw {

// x or a weight, on its way into the stages. It is on the left if it gives the sums their rows.
template <class Plan>
struct Feed : Plan {
  const typename Plan::Copy::template Source<typename Plan::Tile::Element>& from;

  GW_DEVICE explicit Feed(decltype(from) source) : from(source) {}

  template <class Gemm>
  static GW_DEVICE Window window(const Order<Gemm>& order, const Unit& unit, int block) {
    return {unit.batch, Plan::left ? unit.row : unit.col, (unit.first_block + block) * Plan::Tile::cols,
            Plan::left ? order.rows : order.cols, order.k};
  }
};

// A place in the ring. The weights of a gated GEMM lie one under the other, as one taller tile.
template <class Plan>
class Stage : public RingPlace<Plan::stages> {
 public:
  GW_DEVICE u32 address() const { return ptx::shared_base() + Plan::ring + this->index * Plan::stage_bytes; }

  struct Tiles {
    Ready<typename Plan::Left> left;
    Ready<typename Plan::Right> right;
  };

 private:
  // Only a ring knows when its copies have landed.
  template <class>
  friend class TmaRing;
  template <class, class...>
  friend class Multistage;

  GW_DEVICE Tiles tiles() const {
    static_assert(Plan::Left::bytes + Plan::Right::bytes <= Plan::stage_bytes && Plan::stage_bytes % 1024 == 0);
    return {{address(), 0, 0}, {address() + Plan::Left::bytes, 0, 0}};
  }
};

}  // namespace gw
