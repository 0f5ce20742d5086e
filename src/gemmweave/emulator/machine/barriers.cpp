// mbarrier: a phase completes when every arrival has come and every expected byte has landed.
#include "machine.hpp"

namespace gw::ptx {

Barrier& barrier_at(Block& block, u32 address, Site site) {
  const auto found = block.barriers.find(address);
  if (found == block.barriers.end()) fail(site, "a barrier is used that was never initialised");
  return found->second;
}

void update(Barrier& barrier, int arrivals, int bytes, Site site) {
  barrier.missing -= arrivals;
  barrier.bytes += bytes;
  if (barrier.missing < 0) fail(site, "a barrier gets more arrivals than it was initialised for");
  if (barrier.missing == 0 && barrier.bytes == 0) {
    barrier.missing = barrier.arrivals;
    barrier.phase ^= 1;
  }
}

void barrier_init(u32 barrier, int arrivals, Site site) {
  access_shared(barrier, 8, Access::write, site);
  self().block->barriers[barrier] = {arrivals, arrivals};
  self().block->barriers[barrier].fences_before = self().block->fences + 1;
}

void barrier_arrive_expecting(u32 barrier, int bytes, Site site) {
  end_epoch();
  update(barrier_at(*self().block, barrier, site), 1, bytes, site);
}

void barrier_arrive_at(u32 barrier, int rank, Site site) {
  end_epoch();
  update(barrier_at(peer(rank, site), barrier, site), 1, 0, site);
}

void barrier_wait(u32 address, int parity, Site site) {
  Barrier* barrier = self().barrier = &barrier_at(*self().block, address, site);
  wait_until([barrier, parity] { return barrier->phase != parity; }, "a barrier", site);
  self().barrier = nullptr;
}

}  // namespace gw::ptx
