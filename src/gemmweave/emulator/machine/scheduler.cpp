// Runs a grid. Each warp goes as far as it can before the next one moves, and so does each block of a cluster. That is
// the skew that shows a missing barrier. When nobody can move, a copy that somebody waits for lands; if there is none,
// that is a deadlock.
#include <sys/mman.h>
#include <ucontext.h>

#include "machine.hpp"

namespace gw::ptx {
namespace {

constexpr size_t stack_bytes = 1 << 20;  // reserved, and touched only as far as it is used
jmp_buf scheduler, aborted;

std::string place(Site site) {
  const char* file = std::strncmp(site.file, "./", 2) == 0 ? site.file + 2 : site.file;
  return std::string(file) + ":" + std::to_string(site.line);
}

[[noreturn]] void abort_with(std::string fault) {
  machine.fault = std::move(fault);
  _longjmp(aborted, 1);
}

void* stack(size_t index) {
  static std::vector<void*> stacks;
  while (stacks.size() <= index) {
    void* memory =
        mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) abort_with("there is no memory for a thread's stack");
    mprotect(memory, 4096, PROT_NONE);
    stacks.push_back(memory);
  }
  return stacks[index];
}

void thread_main() {
  machine.launch.entry(machine.launch.parameters);
  const Site end = {"the kernel's end", 0};
  if (!self().stores.idle()) fail(end, "a TMA store has not been waited for");
  if (self().unlanded) fail(end, "a cp.async has not been waited for");
  if (!self().warp().wgmmas.idle()) fail(end, "a wgmma has not been waited for");
  self().done = true;
  --self().block->running;
  _longjmp(scheduler, 1);
}

// ucontext only starts a fiber: its own switch makes a system call, and longjmp does not.
void resume(Thread& thread, size_t slot) {
  machine.current = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stack(slot);
  start.uc_stack.ss_size = stack_bytes;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

// The two modes go in opposite orders, so that nothing comes to depend on either.
int in_turn(int turn, int count) { return machine.late ? count - 1 - turn : turn; }

bool advance_warp(std::vector<Thread>& threads, int warp) {
  bool moved = false;
  for (bool again = true; again; moved |= again) {
    again = false;
    for (int turn = 0; turn < 32; ++turn) {
      const int slot = 32 * warp + in_turn(turn, 32);
      Thread& thread = threads[slot];
      if (thread.done || (thread.started && !thread.ready())) continue;
      resume(thread, slot);
      again = true;
    }
  }
  return moved;
}

bool advance_block(std::vector<Thread>& threads, int rank) {
  const int warps = machine.launch.threads / 32;
  bool moved = false;
  for (int turn = 0; turn < warps; ++turn) moved |= advance_warp(threads, rank * warps + in_turn(turn, warps));
  return moved;
}

bool land_a_copy(std::vector<Thread>& threads) {
  for (Thread& thread : threads) {
    if (thread.done || !thread.barrier || thread.barrier->in_flight.empty()) continue;
    machine.current = &thread;
    // No more than the waiter needs: a barrier that completes too soon then leaves a copy in flight.
    std::vector<Deferred>& queue = thread.barrier->in_flight;
    size_t landed = 0;
    while (landed < queue.size() && !thread.ready()) queue[landed++]();
    queue.erase(queue.begin(), queue.begin() + landed);
    return true;
  }
  return false;
}

[[noreturn]] void report_deadlock(const std::vector<Thread>& threads) {
  std::map<std::string, int> waiting;
  for (const Thread& thread : threads) {
    if (!thread.done) ++waiting[std::string(thread.waits_for) + " at " + place(thread.site)];
  }
  std::string report = "deadlock in block " + std::to_string(threads[0].block->index);
  for (const auto& [where, count] : waiting) report += "; " + std::to_string(count) + " threads wait for " + where;
  abort_with(report);
}

void check_finished(const Block& block) {
  const std::string name = "block " + std::to_string(block.index);
  for (const auto& [address, barrier] : block.barriers) {
    if (!barrier.in_flight.empty()) abort_with(name + " ended with a copy to its shared memory in flight");
  }
  for (size_t warp = 0; warp < block.warps.size(); ++warp) {
    if (block.warps[warp].wgmma_count != block.warps[warp / 4 * 4].wgmma_count) {
      abort_with(name + ": the warps of one warpgroup issued different numbers of wgmmas");
    }
  }
}

void run_cluster(int first_block) {
  static std::vector<Thread> threads;  // static, because a fault leaves by longjmp, which runs no destructors
  const Launch& launch = machine.launch;
  threads.clear();
  machine.cluster.assign(launch.cluster, {});
  machine.cluster_meeting = {};
  for (Block& block : machine.cluster) {
    block.index = first_block++;
    block.shared.assign(launch.shared_bytes, 0xFF);  // NaN in every format
    block.words.resize((launch.shared_bytes + 3) / 4);
    block.epochs.assign(launch.threads, 1);
    block.warps.resize(launch.threads / 32);
    for (; block.running < launch.threads; ++block.running) {
      threads.push_back({&block, block.running});
      threads.back().may_touch_global = !launch.dependent;
    }
  }

  while (!std::all_of(threads.begin(), threads.end(), [](const Thread& thread) { return thread.done; })) {
    bool moved = false;
    for (int turn = 0; turn < launch.cluster && !moved; ++turn) {
      moved = advance_block(threads, in_turn(turn, launch.cluster));
    }
    if (!moved && !land_a_copy(threads)) report_deadlock(threads);
  }
  for (const Block& block : machine.cluster) check_finished(block);
}

}  // namespace

bool run(const Launch& launch) {
  machine.launch = launch;
  if (_setjmp(aborted)) return false;
  const int clusters = launch.blocks / launch.cluster;
  for (int turn = 0; turn < clusters; ++turn) run_cluster(in_turn(turn, clusters) * launch.cluster);
  return true;
}

Block& peer(int rank, Site site) {
  if (rank < 0 || rank >= machine.launch.cluster)
    fail(site, "the cluster has no block of rank " + std::to_string(rank));
  if (machine.cluster[rank].running == 0) fail(site, "another block's shared memory is used after it has left");
  return machine.cluster[rank];
}

void fail(Site site, const std::string& problem) {
  const std::string who = "block " + std::to_string(self().block->index) + ", thread " + std::to_string(self().index);
  abort_with(problem + ", at " + (site.line ? place(site) : site.file) + " (" + who + ")");
}

void wait_until(std::function<bool()> ready, const char* what, Site site) {
  if (ready()) return;
  Thread& thread = self();
  thread.ready = std::move(ready);
  thread.waits_for = what;
  thread.site = site;
  if (!_setjmp(thread.context)) _longjmp(scheduler, 1);
}

// Blocks until `size` threads have come, all from one line. The last to come runs `once` before any goes on.
void meet(Meeting& meeting, int size, const char* what, Site site, const std::function<void()>& once) {
  if (meeting.arrived > 0 && (meeting.site.line != site.line || std::strcmp(meeting.site.file, site.file) != 0)) {
    fail(site, std::string("threads that must meet have diverged: the others are at ") + place(meeting.site));
  }
  meeting.site = site;
  if (++meeting.arrived < size) {
    return wait_until([&meeting, mine = meeting.generation] { return meeting.generation != mine; }, what, site);
  }
  if (once) once();
  meeting.arrived = 0;
  ++meeting.generation;
}

}  // namespace gw::ptx
