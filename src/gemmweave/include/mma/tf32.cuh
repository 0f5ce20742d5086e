// fp32 on the tensor cores, which read only TF32: an operand's leading 11 bits.
//
// To be as accurate as fp32, each operand is split into its leading bits and a residual, and three products are summed:
//
//   a * b = leading(a) * leading(b) + leading(a) * residual(b) + residual(a) * leading(b)
//
// Residuals are scaled up, so that they keep their bits where the operand is tiny, and their products are summed apart.
// That also lets an infinity through: its residual is NaN, and a sum of residuals that is not finite is dropped.
#pragma once

#include <mma/multiply.cuh>

namespace gw {

constexpr float residual_scale = 1024;

// The tensor cores truncate the residual too. A little more than the scale makes that about as good as rounding it.
GW_DEVICE u32 residual_of(u32 value, u32 leading) {
  return ptx::float_bits(ptx::subtract(ptx::bits_float(value), ptx::bits_float(leading)) * (residual_scale + 0.375f));
}

// A right operand serves as its own leading part.
GW_DEVICE u32 residual_of(u32 value) { return residual_of(value, value & tf32::kept); }

// A left one is rounded, unless it would overflow. The fourth product, which is left out, then has no sign of its own.
GW_DEVICE u32 leading_of(u32 value) {
  return (ptx::magnitude(ptx::bits_float(value)) < 3.4e38f ? value + 0x1000 : value) & tf32::kept;
}

GW_DEVICE float with_residuals(float sum, float residuals) {
  return ptx::magnitude(residuals) < infinity() ? ptx::fma(residuals, 1 / residual_scale, sum) : sum;
}

// At most Steps steps of a left operand, in its two parts.
template <int Rows, int Steps>
struct SplitFragment {
  Fragment<tf32, Rows, 8 * Steps> leading, residual;

  template <int Width, bool Relu>
  GW_DEVICE explicit SplitFragment(const Fragment<float, Rows, Width, Relu>& whole, int first_step = 0) {
#pragma unroll
    for (int strip = 0; strip < Rows / 16; ++strip) {
#pragma unroll
      for (int r = 0; r < 4 * Steps; ++r) {
        const u32 value = 4 * first_step + r < 4 * whole.steps ? whole.at[strip][4 * first_step + r] : 0;
        leading.at[strip][r] = leading_of(value);
        residual.at[strip][r] = residual_of(value, leading.at[strip][r]);
      }
    }
  }
};

// The fold of split products. Tensor cores truncate their running sums, so as with Promote they sum only 32 of K.
struct Split {
  static constexpr bool waits = true;

  // By mma.sync: acc += a @ b.T over `steps` steps. b(column) gives the place of 16 columns in shared memory.
  template <int Rows, int Cols, int Steps, class Right>
  static GW_DEVICE void add(Values<Rows, Cols>& acc, const SplitFragment<Rows, Steps>& a, int steps, Right b) {
#pragma unroll
    for (int n = 0; n < Cols; n += 16) {
      Values<Rows, 16> sums = {}, residuals = {};
#pragma unroll
      for (int k = 0; k < Steps; ++k) {
        if (k >= steps) continue;
        u32 right[4], residual[4];
        b(n).from(0, 8 * k).template load_matrices<false>(right);
#pragma unroll
        for (int r = 0; r < 4; ++r) residual[r] = residual_of(right[r]);
#pragma unroll
        for (int strip = 0; strip < Rows / 16; ++strip) {
          MmaSync::add<tf32, tf32>(residuals.at[strip], a.residual.at[strip] + 4 * k, right);
          MmaSync::add<tf32, tf32>(sums.at[strip], a.leading.at[strip] + 4 * k, right);
          MmaSync::add<tf32, tf32>(residuals.at[strip], a.leading.at[strip] + 4 * k, residual);
        }
      }
      sums.each([&](int strip, int i) {
        acc.at[strip][n / 2 + i] += with_residuals(sums.at[strip][i], residuals.at[strip][i]);
      });
    }
  }

  // By wgmma, to Cols accumulators of one strip. `meanwhile` is called while the tensor cores work.
  template <int Cols, class Accumulators, int Steps, class Tile, class Meanwhile>
  static GW_DEVICE void add(Accumulators& acc, int strip, int col, const SplitFragment<16, Steps>& a, int steps,
                            Ready<Tile> leading, Ready<Tile> residual, Meanwhile meanwhile) {
    Values<16, Cols> part = {};
    Wgmma::multiply(part, a.residual, {0, steps}, leading, /*accumulate=*/false);
    Wgmma::multiply(part, a.leading, {0, steps}, residual, /*accumulate=*/true);
    Wgmma::commit();
    meanwhile();
    Wgmma::wait<0>(part);
    float* const sums = acc.at[strip] + col / 2;
    part.each([&](int, int i) { sums[i] = with_residuals(sums[i], part.at[0][i]); });
    Wgmma::multiply(part, a.leading, {0, steps}, leading, /*accumulate=*/false);
    Wgmma::commit();
    Wgmma::wait<0>(part);
    acc.add(part, strip, col);
  }
};

}  // namespace gw
