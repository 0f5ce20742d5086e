// One stage of a GEMM's ring: a block of K of x and of every weight.
//
// Two pipelines fill the stages, specialized.cuh's and multistage.cuh's. Each has:
//
//   teams, in_flight    the groups of warps that take different tiles; the stages that wgmmas may still be reading
//   produce             what the producers run, if it has any
//   begin, end          bracket the stages of one unit
//   acquire             waits for the next stage, and gives its tiles
//   refill, release     the first follows the start of a stage's multiplying, and the second its end
#pragma once

#include <gemm/schedule.cuh>
#include <pipeline/gather.cuh>
#include <pipeline/ring.cuh>

namespace gw {

// x or a weight, on its way into the stages. It is on the left if it gives the accumulators their rows.
// `Own` has its constants. The terms of a sum of matmuls lie end to end along K, and each has factors of its own.
template <class Own>
struct Factor : Own {
  const typename Own::Copy::template Source<typename Own::Tile::Element>& from;

  GW_DEVICE explicit Factor(decltype(from) source) : from(source) {}

  GW_DEVICE void prefetch_maps() const {
    if constexpr (Own::Copy::is_tma) ptx::tma_prefetch_map(from);
  }

  template <class Schedule>
  static GW_DEVICE Window window(const Schedule& schedule, const Unit& unit, int block) {
    return {unit.batch, Own::left ? unit.row : unit.col,
            (unit.first_k_block + block - Own::first_k_block) * Own::Tile::cols,
            Own::left ? schedule.rows_of(unit) : schedule.cols_of(unit), schedule.k};
  }
};

// An input that a producer loads. TMA fills rows past the end of M with zeros, but takes three times as long over them
// as over real ones. So a second map, whose box is one strip of 16 rows, serves the tiles that M ends in.
template <class Own>
struct Input : Factor<Own> {
  const TensorMap& by_strips;

  GW_DEVICE Input(const TensorMap& whole, const TensorMap& strips) : Factor<Own>(whole), by_strips(strips) {}

  GW_DEVICE void prefetch_maps() const { ptx::tma_prefetch_map(this->from), ptx::tma_prefetch_map(by_strips); }
};

// The weights of a gated GEMM lie one under the other, as one taller tile.
template <class Plan>
struct StageTiles {
  static_assert(Plan::Left::bytes + Plan::Right::bytes <= Plan::stage_bytes && Plan::stage_bytes % 1024 == 0);

  Ready<typename Plan::Left> left;
  Ready<typename Plan::Right> right;

  GW_DEVICE explicit StageTiles(Landed stage)
      : left(stage.tile<typename Plan::Left>()), right(stage.tile<typename Plan::Right>(Plan::Left::bytes)) {}
};

}  // namespace gw
