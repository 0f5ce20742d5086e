// A router's ids, sorted by their experts: a stable counting sort, with no atomics.
//
// Each of the grid's warps owns a run of the ids. It first counts its own for each expert. The sums of the counts
// before it then say where its first row of each expert goes, and it walks its run again to hand the rows out. With
// more than one block, a kernel before this one leaves every block's counts in scratch memory.
#pragma once

#include <team.cuh>

namespace gw {

// Ids of no expert fall in one more bin, the last.
template <class Plan, class Id>
class Sort {
  static constexpr int bins = Plan::experts + 1, warps = Plan::threads / 32;

 public:
  // Called by the whole block, which has counted its ids when this returns.
  GW_DEVICE Sort(Size size, const Tensor<Id>& ids)
      : ids_(ids), choices_(u32(size.rows) * Plan::k), warp_(warp_index()) {
    for (int bin = lane(); bin < bins; bin += 32) ptx::store_shared(cursor(warp_, bin), 0);
    Warp::sync();
    ptx::wait_for_earlier_kernels();
    ptx::let_next_kernel_start();
    walk([](u32, int, int) {});
    ptx::sync_block();
  }

  GW_DEVICE void leave_counts(u8* scratch) const {
    for (int bin = ptx::thread_index(); bin < bins; bin += Plan::threads) {
      ptx::store_global((int*)scratch + ptx::block_index() * bins + bin, counted(bin));
    }
  }

  // Calls of_expert(expert, count, end) for each expert, and of_choice(token, slot, row, is_chosen) for each id.
  template <class OfExpert, class OfChoice>
  GW_DEVICE void finish(const u8* scratch, OfExpert of_expert, OfChoice of_choice) const {
    for (int bin = ptx::thread_index(); bin < bins; bin += Plan::threads) {
      int before = 0, total = Plan::blocks > 1 ? 0 : counted(bin);
#pragma unroll 16
      for (int block = 0; Plan::blocks > 1 && block < Plan::blocks; ++block) {
        const int count = ptx::load_global((const int*)scratch + block * bins + bin);
        total += count, before += block < ptx::block_index() ? count : 0;
      }
      ptx::store_shared(start(bin), total);
      for (int warp = 0; warp < warps; ++warp) before += exchange(cursor(warp, bin), before);
    }
    ptx::sync_block();
    if (warp_ == 0) {
      scan<bins>([](int bin) { return ptx::load_shared<int>(start(bin)); },
                 [&](int bin, int first, int count) {
                   ptx::store_shared(start(bin), first);
                   if (ptx::block_index() == 0 && bin < Plan::experts) of_expert(bin, count, first + count);
                 });
    }
    ptx::sync_block();
    walk([&](u32 choice, int bin, int place) {
      of_choice(choice / Plan::k, choice % Plan::k, ptx::load_shared<int>(start(bin)) + place, bin < Plan::experts);
    });
  }

 private:
  // Calls visit(choice, bin, place) for each of this warp's ids. The place is the bin's cursor, which then moves on.
  template <class Visit>
  GW_DEVICE void walk(Visit visit) const {
    constexpr u32 together = 4, all_warps = Plan::blocks * warps;  // loads in flight
    const u32 run = ((choices_ - 1) / (32 * all_warps) + 1) * 32;
    const u32 first = (ptx::block_index() * warps + warp_) * run;
    const u32 end = first + run < choices_ ? first + run : choices_;
    for (u32 next = first; next < end; next += 32 * together) {
      int own[together];
#pragma unroll
      for (u32 j = 0, choice = next + lane(); j < together; ++j, choice += 32)
        own[j] = choice < end ? bin_of(choice) : -1;
#pragma unroll
      for (u32 j = 0, choice = next + lane(); j < together && next + 32 * j < end; ++j, choice += 32) {
        const u32 alike = ptx::matching_lanes(own[j]), earlier = alike & ((1u << lane()) - 1);
        const int place = own[j] < 0 ? 0 : ptx::load_shared<int>(cursor(warp_, own[j]));
        Warp::sync();
        if (own[j] >= 0 && !earlier) ptx::store_shared(cursor(warp_, own[j]), place + ptx::count_bits(alike));
        Warp::sync();
        if (own[j] >= 0) visit(choice, own[j], place + ptx::count_bits(earlier));
      }
    }
  }

  GW_DEVICE int bin_of(u32 choice) const {
    const auto id = ptx::load_global(ids_.address(0, choice / Plan::k, choice % Plan::k)).bits;
    return id >= 0 && id < Plan::experts ? id : Plan::experts;
  }

  static GW_DEVICE int counted(int bin) {
    int total = 0;
    for (int warp = 0; warp < warps; ++warp) total += ptx::load_shared<int>(cursor(warp, bin));
    return total;
  }

  static GW_DEVICE int exchange(u32 address, int value) {
    const int old = ptx::load_shared<int>(address);
    ptx::store_shared(address, value);
    return old;
  }

  static GW_DEVICE u32 cursor(int warp, int bin) { return ptx::shared_base() + 4 * (warp * bins + bin); }
  static GW_DEVICE u32 start(int bin) { return cursor(warps, bin); }

  const Tensor<Id>& ids_;
  const u32 choices_;
  const int warp_;
};

GW_DEVICE void store_index(const Tensor<int32>& to, int row, int col, int value) {
  ptx::store_global(to.address(0, row, col), int32{value});
}

}  // namespace gw
