// The emulated machine's state. One cluster of blocks runs at a time, and each of its threads is a fiber.
//
// An asynchronous instruction has two halves. When it is issued, it marks the shared memory that it will use as in
// flight. Its effect is a Deferred, which also clears those marks. In late mode that runs only when some thread waits
// for it, so a kernel that lacks the wait meets the marks, and fails whatever the timing.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <ptx/ptx.cuh>
#include <string>
#include <vector>

namespace gw::ptx {

constexpr u32 shared_start = 1024;  // as on Hopper, so that a kernel cannot assume 0

// Work that has been issued, and takes effect when it is run.
using Deferred = std::function<void()>;

// Work that is committed in groups, and waited for by how many groups may remain.
struct Groups {
  std::vector<Deferred> open;
  std::deque<std::vector<Deferred>> committed;

  void commit() { committed.emplace_back().swap(open); }

  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front()) {
      for (const Deferred& work : committed.front()) work();
    }
  }

  bool idle() const {
    return open.empty() && std::all_of(committed.begin(), committed.end(), [](auto& group) { return group.empty(); });
  }
};

struct Barrier {
  int arrivals, missing, bytes = 0, phase = 0;
  u32 fences_before = 0;            // as for a Word: TMA reaches a barrier through the async proxy too
  std::vector<Deferred> in_flight;  // copies that will complete on it
};

// What is known about four bytes of shared memory.
//
// TMA and wgmma reach shared memory through the async proxy, which a barrier alone does not order with ordinary
// accesses. So they may read an ordinary write only after a later proxy fence, and TMA may overwrite a word only after
// each warp that read it has fenced.
//
// A thread's load or store is ordered before another thread's only if it has since synchronised: at a barrier, a warp
// sync or a fence. That ends its epoch. A shuffle or a tensor-core instruction does not, though the lanes meet there.
struct Word {
  u16 writers = 0, readers = 0;  // asynchronous accesses in flight
  bool written = false;
  bool stored = false;  // the last load or store of the whole word: which it was, its thread, and that one's epoch
  u16 thread = 0;
  u32 epoch = 0;
  u32 fences_before = 0;   // for an ordinary write, 1 + the block's fence count at the time
  u32 unfenced_warps = 0;  // a bit for each warp whose ordinary read TMA could still overtake
};

// A point that a group of threads must all reach.
struct Meeting {
  int arrived = 0;
  u64 generation = 0;
  Site site = {};
};

// The registers that one tensor-core instruction adds to.
struct Accumulators {
  std::array<float*, 32> lanes;
  int per_lane;
};

// Pieces of 16 bytes that a wgmma reads: their addresses in shared memory, and their data.
using Chunks = std::vector<std::pair<u32, const u8*>>;

struct Warp {
  Meeting meeting;
  const void* operands[32];  // each lane's part of the collective instruction under way
  Groups wgmmas;
  std::deque<Accumulators> unsettled;  // those of the wgmmas that have not taken effect, oldest first
  std::deque<Chunks> left_operands;    // those that it has finished with, and another warp of its warpgroup has not
  bool fenced = false;
  u64 wgmma_count = 0;
  std::vector<u32> unfenced_words;  // the words that have this warp's bit
};

struct Block {
  int index;
  std::vector<u8> shared;
  std::vector<Word> words;
  u32 fences = 0;
  std::vector<u32> epochs;  // each thread's, from 1
  std::map<u32, Barrier> barriers;
  std::vector<Warp> warps;
  Meeting meetings[16];
  int running = 0;  // threads
};

struct Thread {
  Block* block;
  int index;
  jmp_buf context;
  bool started = false, done = false, may_touch_global = false;
  // While blocked: what it waits for, and where.
  std::function<bool()> ready;
  Site site = {};
  const char* waits_for = "";
  Barrier* barrier = nullptr;

  Groups copies, stores;  // cp.async that no barrier tracks, and TMA
  int unlanded = 0;       // its cp.async in flight, tracked or not

  int lane() const { return index % 32; }
  Warp& warp() const { return block->warps[index / 32]; }
};

struct Range {
  const u8 *low, *high;
  bool writable;
};

struct Launch {
  void (*entry)(const void*);
  const void* parameters;
  int blocks, threads, shared_bytes;
  bool dependent = false;
  int cluster = 1;
};

struct Machine {
  bool late = true;           // asynchronous work takes effect as late as is legal, and not as early
  std::vector<Range> ranges;  // the global memory that the call may touch
  std::string fault;
  Launch launch;
  std::vector<Block> cluster;
  Meeting cluster_meeting;
  Thread* current = nullptr;
};

inline Machine machine;
inline Thread& self() { return *machine.current; }

// scheduler.cpp
bool run(const Launch&);
Block& peer(int rank, Site);
[[noreturn]] void fail(Site, const std::string& problem);
void wait_until(std::function<bool()> ready, const char* what, Site);
void meet(Meeting&, int size, const char* what, Site, const std::function<void()>& once = {});

// Runs `work` now, or leaves it in `queue` for the latest moment.
inline void schedule(std::vector<Deferred>& queue, Deferred work) {
  if (machine.late) return queue.push_back(std::move(work));
  work();
}

// One instruction for a whole warp: when all lanes have come, `execute` gets every lane's operands.
template <class Operands, class Execute>
void collective(Operands mine, const char* what, Site site, Execute execute) {
  Warp& warp = self().warp();
  warp.operands[self().lane()] = &mine;
  meet(warp.meeting, 32, what, site, [&] { execute(reinterpret_cast<const Operands* const*>(warp.operands)); });
}

// memory.cpp
u8* access_shared(Block&, u32 address, int bytes, Access, Site);
void release(Block&, u32 address, int bytes, Access);
inline void end_epoch() { ++self().block->epochs[self().index]; }
void check_ordered(u32 address, int bytes, Access, Site);
void retire_reads();
void check_reads_retired(Block&, u32 address, int bytes, Site);
inline u32 swizzled(u32 address, int span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

// barriers.cpp
Barrier& barrier_at(Block&, u32 address, Site);
void update(Barrier&, int arrivals, int bytes, Site);

// copies.cpp
struct EncodedMap {
  u8* data;
  u64 sizes[4], strides[3];
  u32 axes, box[2];
  int element_bytes, swizzle;
  bool rounds;  // to TF32
};

}  // namespace gw::ptx
