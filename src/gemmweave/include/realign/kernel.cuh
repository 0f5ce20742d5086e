// The small kernel that copies unaligned operands into the workspace, where the next kernel can load them by TMA.
#pragma once

#include <groups.cuh>
#include <team.cuh>

namespace gw {

// Which rows to copy: whether a batch is needed, and which row of the source each one is. A negative one is zeros.
struct AllRows {
  static GW_DEVICE bool has(u32) { return true; }
  static GW_DEVICE u32 source_of(u32 row) { return row; }
};

template <class T>
struct GatheredRows : Gathered<T> {
  static GW_DEVICE bool has(u32) { return true; }
};

template <int Groups>
struct BusyGroups : AllRows {
  Ends<Groups> ends;
  GW_DEVICE bool has(int group) const { return ends[group] > ends[group - 1]; }
};

// Copies Own::width columns into rows of Own::pitch elements, 16 bytes for each thread at a time. The source is read
// Own::vector elements at a time, and lanes follow its contiguous axis: down the rows if Own::by_columns.
// Operands start at different blocks, so that small ones are copied at the same time.
template <class Own, class T, class Rows = AllRows>
GW_DEVICE void realign(const Tensor<T>& from, u8* scratch, u32 rows, u32 batches, Rows wanted = {}) {
  constexpr u32 count = 16 / sizeof(T), across = (Own::width + count - 1) / count;
  constexpr u32 piece_bytes = Own::vector * sizeof(T);
  using Piece = Packet<piece_bytes>;
  const u32 blocks = ptx::block_count(), block = (ptx::block_index() + Own::first_block) % blocks;
  const i64 step = Own::vector > 1 ? 1 : from.col_stride;
  for (u32 batch = 0; batch < batches; ++batch) {
    if (!wanted.has(batch)) continue;
#pragma unroll 2
    for (u64 chunk = block * Own::threads + ptx::thread_index(); chunk < u64(rows) * across;
         chunk += blocks * Own::threads) {
      const u32 row = Own::by_columns ? chunk % rows : chunk / across;
      const u32 col = (Own::by_columns ? chunk / rows : chunk % across) * count;
      const auto source_row = wanted.source_of(row);
      const T* const source = from.data + (same<Rows, GatheredRows<T>> ? 0 : batch * from.batch_stride) +
                              source_row * from.row_stride + col * step;
      Vector<u32, 4> words = {};
#pragma unroll
      for (u32 e = 0, byte = 0; e < count; e += Own::vector, byte += piece_bytes) {
        if (col + e >= Own::width || i64(source_row) < 0) continue;
        const Piece piece = ptx::load_global((const Piece*)(source + e * step));
        if constexpr (piece_bytes < 4) {
          words.at[byte / 4] |= u32(piece) << 8 * (byte % 4);
        } else {
#pragma unroll
          for (u32 w = 0; w < piece_bytes / 4; ++w) words.at[byte / 4 + w] = piece.at[w];
        }
      }
      ptx::store_global((Vector<u32, 4>*)((T*)scratch + (u64(batch) * rows + row) * Own::pitch + col), words);
    }
  }
}

}  // namespace gw
