// mma.sync and wgmma. Either gives each warp 16 rows of accumulators, over 32 bytes of K.
#include "machine.hpp"

namespace gw::ptx {
namespace {

using Row = std::array<float, 32>;  // a row's part of one step; wider types fill less of it
using Rows = std::vector<Row>;

int bytes_of(Format format) {
  return format == Format::tf32 ? 4 : format == Format::f16 || format == Format::bf16 ? 2 : 1;
}

// Decoding takes much of the emulator's time, so the narrow formats are looked up.
template <class Bits>
void decode_all(float* to, const void* from, int count, Format format) {
  static std::vector<float> tables[4];
  std::vector<float>& table = tables[int(format)];
  while (table.size() < 1u << 8 * sizeof(Bits)) table.push_back(decode(format, table.size()));
  for (int i = 0; i < count; ++i) to[i] = table[static_cast<const Bits*>(from)[i]];
}

void decode_into(Row& row, int first_byte, const void* from, int bytes, Format format) {
  const int size = bytes_of(format);
  float* const to = &row[first_byte / size];
  if (size == 1) decode_all<u8>(to, from, bytes, format);
  if (size == 2) decode_all<u16>(to, from, bytes / 2, format);
  for (int i = 0; size == 4 && i < bytes / 4; ++i) to[i] = decode(format, static_cast<const u32*>(from)[i]);
}

struct Operands {
  float* d;
  const u32 *a, *b;
};

Rows left_from_registers(const Operands* const* lanes, Format format) {
  Rows rows(16);
  for (int lane = 0; lane < 32; ++lane) {
    for (int r = 0; r < 4; ++r)
      decode_into(rows[lane / 4 + 8 * (r % 2)], 16 * (r / 2) + 4 * (lane % 4), lanes[lane]->a + r, 4, format);
  }
  return rows;
}

inline double exact_step(double sum, const Row& a, const Row& b, int depth) {
  double parts[4] = {sum, -0.0, -0.0, -0.0};  // which do not wait for each other
  for (int k = 0; k < depth; k += 4) {
    for (int j = 0; j < 4; ++j) parts[j] += double(a[k + j]) * b[k + j];
  }
  return (parts[0] + parts[1]) + (parts[2] + parts[3]);
}

// All steps truncate their sum. It shows only in TF32, whose split products are meant to keep every bit.
float tf32_step(double sum, const Row& a, const Row& b) {
  sum = exact_step(sum, a, b, 8);
  const float nearest = sum;
  return std::isfinite(nearest) && std::fabs(nearest) > std::fabs(sum) ? std::nextafter(nearest, 0.0f) : nearest;
}

// FP8 tensor cores align all terms to the largest, and keep 14 bits.
float fp8_step(float before, const Row& a, const Row& b) {
  const float exact = exact_step(before, a, b, 32);
  float largest = std::fabs(before);
  for (int k = 0; k < 32; ++k) largest = std::max(largest, std::fabs(a[k] * b[k]));
  if (largest == 0 || !std::isfinite(exact)) return exact;
  const float scale = std::ldexp(1.0f, 13 - std::ilogb(largest));
  int sum = int(before * scale);
  for (int k = 0; k < 32; ++k) sum += int(a[k] * b[k] * scale);
  return sum / scale;
}

void multiply(const Accumulators& d, const Rows& a, const Rows& b, Format format, bool accumulate) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < d.per_lane; ++i) {
      const Row &left = a[lane / 4 + 8 * (i / 2 % 2)], &right = b[8 * (i / 4) + 2 * (lane % 4) + i % 2];
      const float before = accumulate ? d.lanes[lane][i] : 0;
      d.lanes[lane][i] = format == Format::tf32  ? tf32_step(before, left, right)
                         : bytes_of(format) == 1 ? fp8_step(before, left, right)
                                                 : exact_step(before, left, right, 16);
    }
  }
}

void end_read(Block& block, const Chunks& chunks) {
  for (const auto& [address, data] : chunks) release(block, address, 16, Access::async_read);
}

// A warp needs 16 rows of a left operand, but the instruction is the warpgroup's, and PTX does not say which warp reads
// what. So all 64 must be there when any warp starts, and stay until all four have finished.
void end_left_read(Block& block, int warp, const Chunks& chunks) {
  block.warps[warp].left_operands.push_back(chunks);
  Warp* const four = &block.warps[warp / 4 * 4];
  if (std::any_of(four, four + 4, [](const Warp& each) { return each.left_operands.empty(); })) return;
  for (Warp* each = four; each < four + 4; ++each) {
    end_read(block, each->left_operands.front());
    each->left_operands.pop_front();
  }
}

// Starts an asynchronous read of `count` rows from `first` on, of the matrix that a wgmma descriptor selects. The
// function that it returns ends the read, and gives the rows as they are by then.
std::function<Rows()> start_reading(u64 descriptor, int first, int count, bool is_left, bool transposed, Format format,
                                    Site site) {
  const u32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
  const u32 stride = (descriptor >> 32 & 0x3FFF) << 4, span = 256 >> (descriptor >> 62);
  if (span == 256) fail(site, "the emulator has no unswizzled wgmma layout");
  if (transposed && bytes_of(format) != 2) fail(site, "wgmma can transpose only 16-bit types");
  // A chunk is 16 bytes: half of a row's step or, transposed, eight rows at one k.
  Chunks chunks;
  chunks.reserve(2 * count + 3);
  const auto start_chunk = [&](int top, int chunk) {
    const u32 line = transposed ? chunk % 16 : top + chunk / 2;
    const u32 byte = transposed ? 2 * top + chunk / 16 * 16 : chunk % 2 * 16;
    const u32 address =
        swizzled(start + line / 8 * stride + line % 8 * span + byte / span * leading + byte % span, span);
    chunks.emplace_back(address, access_shared(address, 16, Access::async_read, site));
  };
  for (int chunk = 0; chunk < 2 * count; ++chunk) start_chunk(first, chunk);
  for (int top = 0; is_left && top < 64; top += 16) {
    if (top != first) start_chunk(top, 0);  // to save time, one chunk stands for another warp's rows
  }
  return [=, block = self().block, warp = self().index / 32] {
    Rows rows(count);
    for (int chunk = 0; chunk < 2 * count; ++chunk) {
      const u8* const data = chunks[chunk].second;
      if (transposed) {
        for (int r = 0; r < 8; ++r) decode_into(rows[chunk / 16 * 8 + r], 2 * (chunk % 16), data + 2 * r, 2, format);
      } else {
        decode_into(rows[chunk / 2], 16 * (chunk % 2), data, 16, format);
      }
    }
    is_left ? end_left_read(*block, warp, chunks) : end_read(*block, chunks);
    return rows;
  };
}

Accumulators accumulators_of(const Operands* const* lanes, int n) {
  Accumulators accumulators = {{}, n / 2};
  for (int lane = 0; lane < 32; ++lane) accumulators.lanes[lane] = lanes[lane]->d;
  return accumulators;
}

}  // namespace

void mma(float* d, const u32* a, const u32* b, Format a_format, Format b_format, Site site) {
  collective(Operands{d, a, b}, "mma.sync", site, [&](auto lanes) {
    Rows right(8);
    for (int lane = 0; lane < 32; ++lane) {
      for (int r = 0; r < 2; ++r)
        decode_into(right[lane / 4], 16 * r + 4 * (lane % 4), lanes[lane]->b + r, 4, b_format);
    }
    multiply(accumulators_of(lanes, 8), left_from_registers(lanes, a_format), right, a_format, true);
  });
}

void wgmma(WgmmaShape shape, float* d, const u32* registers, u64 a, u64 b, bool accumulate, Site site) {
  if (registers) end_epoch();  // it needs the values that the lane has loaded
  collective(Operands{d, registers}, "wgmma", site, [&](auto lanes) {
    Warp& warp = self().warp();
    if (!warp.fenced) fail(site, "a wgmma follows a wait with no wgmma fence between them");
    ++warp.wgmma_count;
    if (registers) retire_reads();  // it cannot start before the ldmatrix that gave its left operand has ended
    warp.unsettled.push_back(accumulators_of(lanes, shape.n));
    const auto right = start_reading(b, 0, shape.n, /*is_left=*/false, shape.transposed_b, shape.b, site);
    const int own_rows = self().index / 32 % 4 * 16;
    const auto left = registers ? [rows = left_from_registers(lanes, shape.a)] { return rows; }
                                : start_reading(a, own_rows, 16, /*is_left=*/true, shape.transposed_a, shape.a, site);
    schedule(warp.wgmmas.open, [&warp, left, right, shape, accumulate] {
      multiply(warp.unsettled.front(), left(), right(), shape.a, accumulate);
      warp.unsettled.pop_front();
    });
  });
}

void wgmma_fence(Site site) {
  meet(self().warp().meeting, 32, "wgmma", site, [] { self().warp().fenced = true; });
}

void wgmma_commit(Site site) {
  meet(self().warp().meeting, 32, "wgmma", site, [] { self().warp().wgmmas.commit(); });
}

void wgmma_wait(int pending, Site site) {
  meet(self().warp().meeting, 32, "wgmma", site, [&] {
    self().warp().wgmmas.wait(pending);
    self().warp().fenced = false;
  });
}

// The library pins an accumulator before it reads it, so this is where a read that comes too soon shows.
void pin_accumulator(float& value, Site site) {
  for (const auto& [lanes, count] : self().warp().unsettled) {
    const float* mine = lanes[self().lane()];
    if (mine <= &value && &value < mine + count) fail(site, "a sum is read while its wgmma has not been waited for");
  }
}

}  // namespace gw::ptx
