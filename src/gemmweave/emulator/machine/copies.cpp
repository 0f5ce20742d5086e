// cp.async and TMA.
#include "machine.hpp"

namespace gw::ptx {
namespace {

// Sixteen bytes of a box: their place in shared memory, and as much of them as lies inside the tensor.
struct Chunk {
  u32 address;
  u8 *in_shared, *in_global;
  int valid;
  bool rounds;  // to TF32, as it is loaded
};

// Splits a TMA box into chunks, checks each, and marks its shared memory as in flight.
std::vector<Chunk> open_box(Block& block, u32 address, const Box& box, Access access, Site site) {
  const auto& map = reinterpret_cast<const EncodedMap&>(box.map);
  const auto [inner, outer, batch, last] = box.at;
  if (box.axes != map.axes) fail(site, "a TMA instruction and its map differ in their number of axes");
  // An H200 faults on a load whose map starts in unmapped memory, wherever the box lies.
  access_global(map.data, map.element_bytes, false, site);
  const int line = map.box[0] * map.element_bytes;
  if (address % 128 != 0) fail(site, "a TMA box in shared memory is not aligned to 128 bytes");
  if (inner * map.element_bytes % 16 != 0) fail(site, "a TMA box starts at an address that is no multiple of 16");
  std::vector<Chunk> chunks;
  for (u32 row = 0; row < map.box[1]; ++row) {
    for (int byte = 0; byte < line; byte += 16) {
      const i64 first = inner * map.element_bytes + byte, left = i64(map.sizes[0]) * map.element_bytes - first;
      const bool inside =
          first >= 0 && u64(outer + row) < map.sizes[1] && u64(batch) < map.sizes[2] && u64(last) < map.sizes[3];
      Chunk chunk = {swizzled(address + row * line + byte, map.swizzle)};
      chunk.rounds = map.rounds;
      chunk.valid = inside ? std::clamp<i64>(left, 0, 16) : 0;
      chunk.in_shared = access_shared(block, chunk.address, 16, access, site);
      if (chunk.valid) {
        chunk.in_global =
            map.data + (last * map.strides[2] + batch * map.strides[1] + (outer + row) * map.strides[0] + first);
        access_global(chunk.in_global, chunk.valid, access == Access::async_read, site);
      }
      chunks.push_back(chunk);
    }
  }
  return chunks;
}

void land(Block& block, const Chunk& chunk, int bytes) {
  std::memset(chunk.in_shared, 0, bytes);
  if (chunk.valid) std::memcpy(chunk.in_shared, chunk.in_global, chunk.valid);
  u32* const words = reinterpret_cast<u32*>(chunk.in_shared);
  if (chunk.rounds) std::transform(words, words + 4, words, round_to_tf32);
  release(block, chunk.address, bytes, Access::async_write);
}

}  // namespace

void copy_async(u32 to, const void* from, int bytes, bool inside, Site site) {
  if (inside && reinterpret_cast<u64>(from) % bytes != 0) fail(site, "cp.async's source is misaligned");
  if (inside) access_global(from, bytes, false, site);
  Block& block = *self().block;
  const Chunk chunk = {to, access_shared(block, to, bytes, Access::async_write, site), (u8*)from, inside ? bytes : 0};
  check_ordered(to, bytes, Access::async_write, site);
  ++self().unlanded;
  schedule(self().copies.open, [&thread = self(), chunk, bytes, site] {
    Block& block = *thread.block;
    --thread.unlanded;
    land(block, chunk, bytes);
    access_shared(block, chunk.address, bytes, Access::write, site);  // to wgmma this is an ordinary write
  });
}

void copy_async_arrive(u32 address, Site site) {
  Barrier& barrier = barrier_at(*self().block, address, site);
  for (Deferred& copy : self().copies.open) barrier.in_flight.push_back(std::move(copy));
  self().copies.open.clear();
  schedule(barrier.in_flight, [&barrier, site] { update(barrier, 1, 0, site); });
}

void copy_async_commit() { self().copies.commit(); }
void copy_async_wait(int pending) { self().copies.wait(pending); }

void load_box(u32 to, u32 address, Box box, u16 blocks, Site site) {
  if (blocks == 0) blocks = 1 << self().block->index % machine.launch.cluster;
  for (int rank = 0; blocks >> rank; ++rank) {
    if (!(blocks >> rank & 1)) continue;
    Block& block = peer(rank, site);
    Barrier& barrier = barrier_at(block, address, site);
    if (barrier.fences_before > block.fences)
      fail(site, "TMA uses a barrier with no proxy fence after its initialisation");
    auto chunks = open_box(block, to, box, Access::async_write, site);
    for (const Chunk& chunk : chunks) check_reads_retired(block, chunk.address, 16, site);
    schedule(barrier.in_flight, [&block, &barrier, chunks = std::move(chunks), site] {
      for (const Chunk& chunk : chunks) land(block, chunk, 16);
      update(barrier, 0, -16 * int(chunks.size()), site);
    });
  }
}

void store_box(u32 from, Box box, Site site) {
  Block& block = *self().block;
  auto chunks = open_box(block, from, box, Access::async_read, site);
  schedule(self().stores.open, [&block, chunks = std::move(chunks)] {
    for (const Chunk& chunk : chunks) {
      if (chunk.valid) std::memcpy(chunk.in_global, chunk.in_shared, chunk.valid);
      release(block, chunk.address, 16, Access::async_read);
    }
  });
}

void tma_store_commit() { self().stores.commit(); }
void tma_store_wait(int pending) { self().stores.wait(pending); }

}  // namespace gw::ptx
