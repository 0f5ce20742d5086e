// The two families of tensor-core instructions, behind one interface:
//
//   multiply(sums, a, b, steps, accumulate)   starts sums (+)= a @ b.T over the first `steps` steps of a
//   multiply<Steps>(sums, a, b, accumulate)   the same from shared memory: a(strip) and b(column) give the place
//   commit()                                  closes a group of those
//   wait<Pending>(sums...)                    returns once all but the last Pending groups have finished
#pragma once

#include <fragment.cuh>

namespace gw {

// Hopper. Four warps issue together, and b is read from shared memory while they go on with other work.
struct Wgmma {
  template <int Rows, int Cols, class A, int Width, bool Relu, class Tile>
  static GW_DEVICE void multiply(Values<Rows, Cols>& sums, const Fragment<A, Rows, Width, Relu>& a, Ready<Tile> b,
                                 int steps, bool accumulate) {
    using Instruction = ptx::Wgmma<Cols, A, typename Tile::Element>;
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < a.steps; ++k) {
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) {
        if (k >= steps) continue;
        Instruction::template issue<Tile::transposed>(sums.at[strip], a.at[strip] + 4 * k,
                                                      descriptor(b.from(0, k * a.step)), accumulate || k > 0);
      }
    }
  }

  // A strip is 64 rows of a, of which each warp sums 16. The columns must be adjacent rows of b.
  template <int Steps, int Rows, int Cols, class Left, class Right>
  static GW_DEVICE void multiply(Values<Rows, Cols>& sums, Left a, Right b, bool accumulate) {
    using A = typename decltype(a(0))::Layout;
    using B = typename decltype(b(0))::Layout;
    using Instruction = ptx::Wgmma<Cols, typename A::Element, typename B::Element>;
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < Steps * A::step; k += A::step) {
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) {
        Instruction::template issue<A::transposed, B::transposed>(sums.at[strip], descriptor(a(strip).from(0, k)),
                                                                  descriptor(b(0).from(0, k)), accumulate || k > 0);
      }
    }
  }

  static GW_DEVICE void commit() { ptx::wgmma_commit(); }

  template <int Pending, class... Sums>
  static GW_DEVICE void wait(Sums&... sums) {
    ptx::wgmma_wait<Pending>();
    (pin(sums.at), ...);
  }

 private:
  template <int Strips, int Count>
  static GW_DEVICE void pin(float (&sums)[Strips][Count]) {
#pragma unroll
    for (int i = 0; i < Strips * Count; ++i) ptx::pin_sum(sums[i / Count][i % Count]);
  }

  // In units of 16 bytes: the start, the distance between panels, and that between groups of eight rows.
  template <class Tile>
  static GW_DEVICE u64 descriptor(Ready<Tile> tile) {
    constexpr u64 swizzle = Tile::swizzle == 128 ? 1 : Tile::swizzle == 64 ? 2 : 3;
    constexpr u32 panels = Tile::transposed ? Tile::panel_bytes / 16 : 1;
    const u32 offset = Tile::transposed ? Tile::unswizzled(tile.col, tile.row) : Tile::unswizzled(tile.row, tile.col);
    const u32 low = ((tile.address & 0x3FFFF) >> 4) + (offset >> 4) + (panels << 16);
    return swizzle << 62 | u64(8 * Tile::swizzle / 16) << 32 | low;
  }
};

// Every other GPU. Each warp loads b itself, once for all of its strips, and has its sums at once.
struct MmaSync {
  template <int Rows, int Cols, class A, int Width, bool Relu, class Tile>
  static GW_DEVICE void multiply(Values<Rows, Cols>& sums, const Fragment<A, Rows, Width, Relu>& a, Ready<Tile> b,
                                 int steps, bool accumulate) {
    if (!accumulate) sums = {};
#pragma unroll
    for (int k = 0; k < a.steps; ++k) {
      if (k < steps) step(sums, a, k, [&](int col) { return b.from(col, k * a.step); });
    }
  }

  template <int Steps, int Rows, int Cols, class Left, class Right>
  static GW_DEVICE void multiply(Values<Rows, Cols>& sums, Left a, Right b, bool accumulate) {
    using A = typename decltype(a(0))::Layout;
    if (!accumulate) sums = {};
#pragma unroll
    for (int k = 0; k < Steps * A::step; k += A::step) {
      Fragment<typename A::Element, Rows, A::step> left;
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) a(strip).from(0, k).load_matrices(left.at[strip]);
      step(sums, left, 0, [&](int col) { return b(col).from(0, k); });
    }
  }

  static GW_DEVICE void commit() {}

  template <int Pending, class... Sums>
  static GW_DEVICE void wait(Sums&...) {}

 private:
  template <int Rows, int Cols, class A, int Width, bool Relu, class Right>
  static GW_DEVICE void step(Values<Rows, Cols>& sums, const Fragment<A, Rows, Width, Relu>& a, int k, Right b) {
    using B = typename decltype(b(0))::Layout::Element;
#pragma unroll
    for (int n = 0; n < Cols; n += 16) {
      u32 right[4];
      b(n).template load_matrices<false>(right);
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) {
        ptx::mma<A, B>(sums.at[strip] + n / 2, a.at[strip] + 4 * k, right);
        ptx::mma<A, B>(sums.at[strip] + n / 2 + 4, a.at[strip] + 4 * k, right + 2);
      }
    }
  }
};

}  // namespace gw
