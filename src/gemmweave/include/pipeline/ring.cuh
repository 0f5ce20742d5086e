// The ring through which producers hand tiles in shared memory to consumers, for every kernel that has producers.
//
// Each stage has two barriers. Producers wait at its `empty` one, start their copies, and those complete its `full`
// one. Consumers wait there, multiply, and arrive at `empty` again. A barrier's phase flips each time round the ring,
// so each side keeps a Cursor. A stage may hold any tiles, and in a cluster it is refilled in all blocks at once.
#pragma once

#include <tile/shared.cuh>

namespace gw {

// A place in a ring of stages, and the phase that its barriers are in there.
template <int Stages>
struct Cursor {
  int index = 0, phase = 0;

  GW_DEVICE void advance() {
    if (++index == Stages) index = 0, phase ^= 1;
  }

  GW_DEVICE void skip(u32 count) {
    phase ^= (index + count) / Stages & 1;
    index = (index + count) % Stages;
  }
};

// Plan::ring_stages stages of Plan::stage_bytes lie at Plan::ring, and their barriers at Plan::ring_barriers.
template <class Plan>
class Ring {
 public:
  using Place = Cursor<Plan::ring_stages>;

  // Called by one thread. The cluster must meet between this and any other use. `releases` counts the arrivals that
  // free a stage, `teams` the warpgroups that take turns, and `fills` the arrivals that fill a stage.
  static GW_DEVICE void prepare(int releases, int teams, int fills = Plan::Producers::size) {
#pragma unroll
    for (int stage = 0; stage < Plan::ring_stages; ++stage) {
      ptx::barrier_init(full(stage), fills);
      ptx::barrier_init(empty(stage), releases);
    }
    for (int team = 0; team < teams; ++team) ptx::barrier_init(turn(team), 4);
  }

  // The producers' side. fill(address, barrier) starts the copies into the next stage.
  template <class Fill>
  static GW_DEVICE void produce(Place& next, Fill fill) {
    const u32 barrier = full(next.index);
    ptx::barrier_wait(empty(next.index), next.phase ^ 1);  // passes at once the first time round
    fill(address(next), barrier);
    next.advance();
  }

  // Producers must outlive their copies, and the arrivals of the cluster's other blocks.
  static GW_DEVICE void drain(Place& next) {
#pragma unroll 1
    for (int left = Plan::ring_stages; left > 0; --left, next.advance()) {
      ptx::barrier_wait(empty(next.index), next.phase ^ 1);
    }
  }

  // The consumers' side. This waits as the stage's kind of copy needs it, and gives the stage's tiles.
  template <class Copy>
  static GW_DEVICE Landed acquire(const Place& next) {
    Copy::take_over(full(next.index), next.phase);
    return Landed(address(next));
  }

  // What `release` takes to free the stage at this place.
  static GW_DEVICE u32 ticket(const Place& place) { return empty(place.index); }

  // One arrival for each calling lane. In a cluster, lane i signals block i.
  static GW_DEVICE void release(u32 ticket) {
    if constexpr (Plan::cluster > 1) ptx::barrier_arrive_at(ticket, lane());
    if constexpr (Plan::cluster == 1) ptx::barrier_arrive(ticket);
  }

  // Warpgroups that start together would all multiply together, and then all leave the tensor cores idle in their
  // epilogues. They can take turns instead: each waits for its own barrier, and passes the turn at another's.
  static GW_DEVICE void await_turn(int team, int phase) { ptx::barrier_wait(turn(team), phase); }
  static GW_DEVICE void pass_turn_to(int team) {
    if (lane() == 0) ptx::barrier_arrive(turn(team));
  }

  static GW_DEVICE u32 address(const Place& place) {
    return ptx::shared_base() + Plan::ring + place.index * Plan::stage_bytes;
  }

 private:
  static GW_DEVICE u32 full(int stage) { return ptx::shared_base() + Plan::ring_barriers + 8 * stage; }
  static GW_DEVICE u32 empty(int stage) { return full(Plan::ring_stages + stage); }
  static GW_DEVICE u32 turn(int team) { return full(2 * Plan::ring_stages + team); }
};

}  // namespace gw
