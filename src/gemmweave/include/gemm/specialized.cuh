// Hopper's pipeline: one producer thread loads by TMA, ahead of the warpgroups that multiply, and on across tiles.
// Its warp or its warpgroup loads block scales, and a factor that is gathered. The one thread still loads the rest.
//
// Cooperative warpgroups share each tile. In ping-pong, two take alternate tiles and take turns at the tensor cores,
// so that one's epilogue is hidden by the other's mainloop.
#pragma once

#include <gemm/stage.cuh>
#include <pipeline/roles.cuh>

namespace gw {

// A factor's share of the work of the producer's threads in one unit, which is none if TMA loads it.
template <class Team, class Factor, bool ByTma = Factor::Copy::is_tma>
struct Copying {
  typename Factor::Copy::template Reader<typename Factor::Tile, Team> reader;

  GW_DEVICE Copying(const Factor& factor, Window at) : reader(factor.from, at) {}
  GW_DEVICE void issue(u32 stage) { reader.issue(stage + Factor::offset, 0); }
  GW_DEVICE void advance() { reader.advance(); }
};

template <class Team, class Factor>
struct Copying<Team, Factor, true> {
  GW_DEVICE Copying(const Factor&, Window) {}
  GW_DEVICE void issue(u32) {}
  GW_DEVICE void advance() {}
};

template <class Plan, class... Factors>
class Specialized : Factors... {
  using Stages = Ring<Plan>;
  using Schedule = typename Plan::Schedule;
  using InputTile = typename Choose<Plan::swap, typename Plan::Right, typename Plan::Left>::Type;
  static constexpr int all_strips = InputTile::rows / 16, strip_bytes = InputTile::bytes / all_strips;
  static constexpr bool all_load = Plan::Producers::size > 1;
  static constexpr int gathered_bytes = ((Factors::Copy::is_tma ? 0 : Factors::Tile::bytes) + ...);
  // To release a stage, a warp arrives once in each block of the cluster. Lanes that have read it themselves, as they
  // do block scales, also arrive one by one: ptxas drops a warp's barrier, and racecheck would then see a race.
  static constexpr int arrivals = Plan::cluster + (Plan::lanes_read ? 32 : 0);

 public:
  static constexpr int teams = Plan::pingpong ? 2 : 1, in_flight = 1;

  // Called by the whole block.
  GW_DEVICE explicit Specialized(const Factors&... factors) : Factors(factors)... {
    if (leads_producers<Plan>(warp_index())) {
      (factors.prefetch_maps(), ...);
      Stages::prepare(/*releases=*/Plan::warps / teams * arrivals, /*teams=*/2,
                      /*fills=*/Plan::Producers::size + all_load);
      ptx::fence_async_proxy();
    }
    sync_cluster<Plan::cluster>();
  }

  GW_DEVICE void produce(const Schedule& schedule) const {
    typename Stages::Place next;
    for (u32 number = 0; schedule.has(number); ++number) {
      const Unit unit = schedule.unit(number);
      const int strips = strips_to_load(schedule, unit);
      const auto by_tma = [&](u32 stage, u32 barrier, int block) GW_INLINE {
        const int left_out = gathered_bytes + (all_strips - strips) * strip_bytes;
        ptx::barrier_arrive_expecting(barrier, Plan::Left::bytes + Plan::Right::bytes - left_out);
        (load<Factors>(*this, stage, barrier, Factors::window(schedule, unit, block), strips), ...);
      };
      if constexpr (all_load) {
        copy_unit(unit, next, by_tma,
                  Copying<typename Plan::Producers, Factors>(*this, Factors::window(schedule, unit, 0))...);
      } else {
#pragma unroll 1
        for (int block = 0; block < unit.k_blocks; ++block) {
          Stages::produce(next, [&](u32 stage, u32 barrier) { by_tma(stage, barrier, block); });
        }
      }
    }
    if constexpr (Plan::cluster > 1 || all_load) Stages::drain(next);
  }

  GW_DEVICE void begin(const Schedule& schedule, u32 number, const Unit&) {
    if constexpr (Plan::pingpong) {
      other_team_ = ~number & 1;
      if (number == 0) return;
      next_.skip(schedule.unit(number - 1).k_blocks);
      oldest_ = next_;
      Stages::await_turn(number & 1, (number - 1) >> 1 & 1);
    }
  }

  GW_DEVICE StageTiles<Plan> acquire() {
    const StageTiles<Plan> tiles(
        Stages::template acquire<typename Choose<(gathered_bytes > 0), Gather, CopyDefaults>::Type>(next_));
    next_.advance();
    return tiles;
  }

  GW_DEVICE void refill() {}  // the producer does

  GW_DEVICE void release() {
    if constexpr (Plan::lanes_read) ptx::barrier_arrive(Stages::ticket(oldest_));
    if (lane() < Plan::cluster) Stages::release(Stages::ticket(oldest_));
    oldest_.advance();
  }

  // In the place of a mainloop, for a cooperative warpgroup that has no use for the unit.
  GW_DEVICE void sit_out(const Unit& unit) {
#pragma unroll 1
    for (int block = 0; block < unit.k_blocks; ++block) acquire(), Warp::sync(), release();
  }

  GW_DEVICE void end() {
    if constexpr (Plan::pingpong) Stages::pass_turn_to(other_team_);
  }

 private:
  // All stages of a unit, where all of the producers load.
  template <class ByTma, class... Copies>
  static GW_DEVICE void copy_unit(const Unit& unit, typename Stages::Place& next, ByTma by_tma, Copies... copies) {
    const bool is_first_warp = warp_index() == Plan::warps;
#pragma unroll 1
    for (int block = 0; block < unit.k_blocks; ++block, (copies.advance(), ...)) {
      Stages::produce(next, [&](u32 stage, u32 barrier) {
        Warp::sync();  // the lanes may have left the wait apart
        if (is_first_warp && Warp::leads()) by_tma(stage, barrier, block);
        (copies.issue(stage), ...);
        ptx::copy_async_arrive(barrier);
      });
    }
  }

  // The strips of the input's tile that TMA loads. Where M ends in it, the others are left as they are: they only make
  // rows that nobody reads.
  static GW_DEVICE int strips_to_load(const Schedule& schedule, const Unit& unit) {
    const int rows = Plan::swap ? schedule.cols_of(unit) - unit.col : schedule.rows_of(unit) - unit.row;
    const int strips = rows > 0 ? (rows + 15) / 16 : 0;
    return Plan::skips_rows && strips <= 2 * all_strips / 3 ? strips : all_strips;  // each box has its cost too
  }

  // The blocks of one row of a cluster share the left tile, and those of one column the right.
  template <class Factor>
  static GW_DEVICE void load(const Factor& factor, u32 stage, u32 barrier, Window at, int strips) {
    if constexpr (Plan::terms > 1) {
      if (u32(at.col) >= Factor::k_blocks * Factor::Tile::cols) return;  // the stage is another term's
    }
    constexpr int shares = Factor::left ? Plan::cluster_cols : Plan::cluster_rows;
    constexpr u16 column = (1 << Plan::cluster_rows) - 1, row = ((1 << Plan::cluster) - 1) / column;
    const int down = Schedule::rank_down(), across = Schedule::rank_across(), share = Factor::left ? across : down;
    const u16 blocks = Factor::left ? row << down : column << across * Plan::cluster_rows;
    const u32 to = stage + Factor::offset;
    if constexpr (Plan::skips_rows && Factor::left != Plan::swap && Factor::Copy::is_tma) {
      if (strips < all_strips) {
        ptx::leave_undefined(to + strips * strip_bytes, (all_strips - strips) * strip_bytes);
#pragma unroll 1
        for (int strip = share; strip < strips; strip += shares) {
          const u32 place = to + strip * strip_bytes;
          const int top = at.row + 16 * strip;
          if constexpr (shares == 1) ptx::tma_load(place, barrier, factor.by_strips, at.col, top, at.batch);
          if constexpr (shares > 1) ptx::tma_multicast(place, barrier, factor.by_strips, at.col, top, at.batch, blocks);
        }
        return;
      }
    }
    if constexpr (Factor::Copy::is_tma) {
      Factor::Copy::template load_share<typename Factor::Tile, shares>(to, barrier, factor.from, at, share, blocks);
    }
  }

  typename Stages::Place next_, oldest_;
  int other_team_ = 0;
};

}  // namespace gw
