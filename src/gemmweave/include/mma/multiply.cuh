// The two families of tensor-core instructions, behind one interface:
//
//   multiply(acc, a, steps, b, accumulate)   starts acc (+)= a @ b.T over those steps of a
//   commit()                                  closes a group of those
//   wait<Pending>(acc...)                    returns once all but the last Pending groups have finished
#pragma once

#include <tile/fragment.cuh>

namespace gw {

struct Steps {
  int first, count;
};

// Hopper. Four warps issue together, and b is read from shared memory while they go on with other work.
struct Wgmma {
  template <int Rows, int Cols, class A, int Width, bool Relu, class Tile>
  static GW_DEVICE void multiply(Values<Rows, Cols>& acc, const Fragment<A, Rows, Width, Relu>& a, Steps steps,
                                 Ready<Tile> b, bool accumulate) {
    using B = typename Choose<same<typename Tile::Element, float>, tf32, typename Tile::Element>::Type;  // truncated
    using Instruction = ptx::Wgmma<Cols, A, B>;
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < a.steps; ++k) {
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) {
        if (k >= steps.count) continue;
        Instruction::template issue<Tile::transposed>(acc.at[strip], a.at[strip] + 4 * (steps.first + k),
                                                      descriptor(b.from(0, k * a.step)), accumulate || k > 0);
      }
    }
  }

  template <int Cols, class A, class B>
  static GW_DEVICE void multiply(Values<16, Cols>& acc, const Parked<A>& a, Steps steps, Ready<B> b, bool accumulate) {
    const auto left = [&](int) { return a.tile.from(0, steps.first * a.step); };
    multiply<Parked<A>::steps>(acc, left, b, accumulate, steps.count);
  }

  // Both from shared memory, the left at a(strip), over the first `count` of Steps steps. A strip is 64 rows of a, of
  // which each warp sums 16.
  template <int Steps, int Rows, int Cols, class Left, class B>
  static GW_DEVICE void multiply(Values<Rows, Cols>& acc, Left a, Ready<B> b, bool accumulate, int count = Steps) {
    using A = typename decltype(a(0))::Layout;
    using Instruction = ptx::Wgmma<Cols, typename A::Element, typename B::Element>;
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < Steps * A::step; k += A::step) {
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) {
        if (k >= count * A::step) continue;
        Instruction::template issue<A::transposed, B::transposed>(acc.at[strip], descriptor(a(strip).from(0, k)),
                                                                  descriptor(b.from(0, k)), accumulate || k > 0);
      }
    }
  }

  static GW_DEVICE void commit() { ptx::wgmma_commit(); }

  template <int Pending, class... Accumulators>
  static GW_DEVICE void wait(Accumulators&... acc) {
    ptx::wgmma_wait<Pending>();
    (pin(acc), ...);
  }

 private:
  template <int Rows, int Cols>
  static GW_DEVICE void pin(Values<Rows, Cols>& acc) {
    acc.each([&](int strip, int i) { ptx::pin_accumulator(acc.at[strip][i]); });
  }

  // In units of 16 bytes: the start, the distance between panels, and that between groups of eight rows.
  template <class Tile>
  static GW_DEVICE u64 descriptor(Ready<Tile> tile) {
    constexpr u64 swizzle = Tile::swizzle == 128 ? 1 : Tile::swizzle == 64 ? 2 : 3;
    constexpr u32 panels = Tile::transposed ? Tile::panel_bytes / 16 : 1;
    const u32 low = ((tile.address() & 0x3FFFF) >> 4) + (tile.offset() >> 4) + (panels << 16);
    return swizzle << 62 | u64(8 * Tile::swizzle / 16) << 32 | low;
  }
};

// Every other GPU. Each warp loads b itself, once for all of its strips, and has its accumulators at once.
struct MmaSync {
  template <int Rows, int Cols, class A, int Width, bool Relu, class Tile>
  static GW_DEVICE void multiply(Values<Rows, Cols>& acc, const Fragment<A, Rows, Width, Relu>& a, Steps steps,
                                 Ready<Tile> b, bool accumulate) {
    if (!accumulate) acc = {};
#pragma unroll
    for (int k = 0; k < a.steps; ++k) {
#pragma unroll
      for (int n = 0; n < Cols; n += 16) {
        if (k >= steps.count) continue;
        u32 right[4];
        b.from(n, k * a.step).template load_operand<false>(right);
#pragma unroll
        for (int strip = 0; strip < Rows / 16; ++strip) {
          add<A, typename Tile::Element>(acc.at[strip] + n / 2, a.at[strip] + 4 * (steps.first + k), right);
        }
      }
    }
  }

  // One step of both operands, in registers. a(strip) and b(column) give their places in shared memory.
  template <class A, class B, int Rows, int Cols>
  struct Step {
    u32 left[Rows / 16][4], right[Cols / 16][4];

    template <class Left, class Right>
    GW_DEVICE void load(Left a, Right b, int k) {
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) a(strip).from(0, k).load_operand(left[strip]);
#pragma unroll
      for (int n = 0; n < Cols; n += 16) b(n).from(0, k).template load_operand<false>(right[n / 16]);
    }

    GW_DEVICE void add_to(Values<Rows, Cols>& acc) const {
#pragma unroll
      for (int n = 0; n < Cols; n += 16) {
#pragma unroll
        for (int strip = 0; strip < Rows / 16; ++strip) add<A, B>(acc.at[strip] + n / 2, left[strip], right[n / 16]);
      }
    }
  };

  static GW_DEVICE void commit() {}

  template <int Pending, class... Accumulators>
  static GW_DEVICE void wait(Accumulators&...) {}

  // To 16 x 16 sums.
  template <class A, class B>
  static GW_DEVICE void add(float* acc, const u32* a, const u32* b) {
    ptx::mma<A, B>(acc, a, b);
    ptx::mma<A, B>(acc + 4, a, b + 2);
  }
};

}  // namespace gw
