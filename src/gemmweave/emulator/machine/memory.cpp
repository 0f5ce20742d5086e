// Global and shared memory, with every access checked.
#include "machine.hpp"

namespace gw::ptx {
namespace {

std::string describe(bool write, int bytes) {
  return std::string(write ? "a write" : "a read") + " of " + std::to_string(bytes) + " bytes";
}

u32 warp_bit() { return 1u << self().index / 32; }

}  // namespace

void access_global(const void* address, int bytes, bool write, Site site) {
  const u8* first = static_cast<const u8*>(address);
  if (!self().may_touch_global) fail(site, "global memory is used before the wait for earlier kernels");
  if ((bytes & (bytes - 1)) == 0 && reinterpret_cast<u64>(first) % (bytes < 16 ? bytes : 16) != 0) {
    fail(site, describe(write, bytes) + " of global memory is misaligned");
  }
  for (const Range& range : machine.ranges) {
    if (range.low <= first && first + bytes <= range.high && (range.writable || !write)) return;
  }
  fail(site, describe(write, bytes) + " of global memory is out of bounds");
}

u32 shared_base() { return shared_start; }

// Checks an access, and returns where its bytes are. An asynchronous access stays in flight until `release`.
u8* access_shared(Block& block, u32 address, int bytes, Access access, Site site) {
  const bool write = access == Access::write || access == Access::async_write;
  const u32 offset = address - shared_start;
  const auto refuse = [&](const char* problem) {
    fail(site, describe(write, bytes) + " of shared memory at offset " + std::to_string(int(offset)) + " " + problem);
  };
  if (u64(offset) + bytes > block.shared.size()) refuse("is out of bounds");
  if (offset % bytes != 0) refuse("is misaligned");
  for (u32 index = offset / 4; index <= (offset + bytes - 1) / 4; ++index) {
    Word& word = block.words[index];
    if (word.writers) refuse("races with a copy that has not been waited for");
    if (write && word.readers) refuse("races with a wgmma or a store that is still reading");
    if (!write && !word.written) refuse("finds nothing written there");
    if (access == Access::async_read && word.fences_before > block.fences)
      refuse("needs a proxy fence after the write");
    word.written |= write;
    word.writers += access == Access::async_write;
    word.readers += access == Access::async_read;
    if (write) word.fences_before = access == Access::write ? block.fences + 1 : 0;
    if (access == Access::read && !(word.unfenced_warps & warp_bit())) {
      word.unfenced_warps |= warp_bit();
      self().warp().unfenced_words.push_back(index);
    }
  }
  return &block.shared[offset];
}

void release(Block& block, u32 address, int bytes, Access access) {
  for (u32 index = (address - shared_start) / 4; bytes > 0; ++index, bytes -= 4) {
    --(access == Access::async_write ? block.words[index].writers : block.words[index].readers);
  }
}

// The current warp's ordinary reads so far are over, as far as TMA is concerned.
void retire_reads() {
  for (const u32 index : self().warp().unfenced_words) self().block->words[index].unfenced_warps &= ~warp_bit();
  self().warp().unfenced_words.clear();
}

void check_reads_retired(Block& block, u32 address, int bytes, Site site) {
  for (u32 index = (address - shared_start) / 4; bytes > 0; ++index, bytes -= 4) {
    if (block.words[index].unfenced_warps)
      fail(site, "TMA overwrites what was read with no proxy fence after the read");
  }
}

void fence_async_proxy() {
  ++self().block->fences;
  retire_reads();
}

u8* access_shared(u32 address, int bytes, Access access, Site site) {
  return access_shared(*self().block, address, bytes, access, site);
}

// Fails if another thread's store, or before a write its load, is in an epoch that has not ended.
void check_ordered(u32 address, int bytes, Access access, Site site) {
  const Block& block = *self().block;
  const u32 offset = address - shared_start;
  const bool write = access != Access::read;
  for (u32 index = offset / 4; index <= (offset + bytes - 1) / 4; ++index) {
    const Word& word = block.words[index];
    if (word.epoch != block.epochs[word.thread] || word.thread == self().index || !(write || word.stored)) continue;
    fail(site, describe(write, bytes) + " of shared memory at offset " + std::to_string(offset) +
                   " races with thread " + std::to_string(word.thread) + ", which has not synchronised since its " +
                   (word.stored ? "store" : "load"));
  }
}

// One thread's load or store. Threads may share a word's bytes, so an access to less than all of it is not recorded.
u8* access_by_thread(u32 address, int bytes, Access access, Site site) {
  Block& block = *self().block;
  u8* const data = access_shared(block, address, bytes, access, site);
  check_ordered(address, bytes, access, site);
  for (u32 index = (address - shared_start) / 4; bytes >= 4; ++index, bytes -= 4) {
    Word& word = block.words[index];
    word.stored = access == Access::write, word.thread = self().index, word.epoch = block.epochs[self().index];
  }
  return data;
}

void fence_block() { end_epoch(); }

// ldmatrix or stmatrix, on four 8x8 matrices. Lane l gives the address of row l % 8 of matrix l / 8. Element (r, c)
// of matrix i is half of register i in lane 4 r + c / 2.
void move_matrices(u32* registers, u32 row, bool transpose, Access access, Site site) {
  struct Operands {
    u32 *registers, row;
  };
  collective(Operands{registers, row}, "ldmatrix or stmatrix", site, [&](auto lanes) {
    for (int line = 0; line < 32; ++line) {
      u16* memory = reinterpret_cast<u16*>(access_shared(lanes[line]->row, 16, access, site));
      check_ordered(lanes[line]->row, 16, access, site);
      for (int element = 0; element < 8; ++element) {
        const int r = transpose ? element : line % 8, c = transpose ? line % 8 : element;
        u16& half = reinterpret_cast<u16*>(lanes[4 * r + c / 2]->registers + line / 8)[c % 2];
        if (access == Access::read) half = memory[element];
        if (access == Access::write) memory[element] = half;
      }
    }
  });
}

}  // namespace gw::ptx
