// Where a thread is, and how threads meet.
#include "machine.hpp"

namespace gw::ptx {

int thread_index() { return self().index; }
int block_index() { return self().block->index; }
int block_count() { return machine.launch.blocks; }
void wait_for_earlier_kernels() { self().may_touch_global = true; }

void sync_warp(Site site) {
  end_epoch();
  meet(self().warp().meeting, 32, "their warp", site);
}

void sync_block(Site site) { sync_threads(0, machine.launch.threads, site); }

void sync_threads(int barrier, int threads, Site site) {
  if (barrier >= 16 || threads % 32 != 0) fail(site, "a block has 16 barriers, each for whole warps");
  end_epoch();
  meet(self().block->meetings[barrier], threads, "their block", site);
}

void sync_cluster(Site site) {
  end_epoch();
  meet(machine.cluster_meeting, machine.launch.cluster * machine.launch.threads, "their cluster", site);
}

u32 shuffle(u32 value, int source, Site site) {
  struct Operands {
    u32 value, *result;
    int source;
  };
  u32 result;
  collective(Operands{value, &result, source}, "a shuffle", site, [&](auto lanes) {
    for (int lane = 0; lane < 32; ++lane) *lanes[lane]->result = lanes[lanes[lane]->source & 31]->value;
  });
  return result;
}

u32 matching_lanes(int value, Site site) {
  struct Operands {
    int value;
    u32* result;
  };
  u32 result = 0;
  collective(Operands{value, &result}, "a match", site, [&](auto lanes) {
    for (int pair = 0; pair < 32 * 32; ++pair) {
      *lanes[pair / 32]->result |= u32(lanes[pair / 32]->value == lanes[pair % 32]->value) << pair % 32;
    }
  });
  return result;
}

int uniform(int value, Site site) {
  collective(value, "a shuffle", site, [&](auto lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      if (*lanes[lane] != value) fail(site, "a value that is said to be uniform differs within the warp");
    }
  });
  return value;
}

}  // namespace gw::ptx
