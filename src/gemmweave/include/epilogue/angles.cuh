// sin and cos. The instructions take an angle within one turn, so the whole turns are taken out first.
#pragma once

#include <tile/fragment.cuh>

namespace gw {

// An epilogue gets one of these for its sines and cosines. Large angles are rare and slow, so `map_periodic` looks at
// a whole patch's angles, and then branches once.
struct Angles {
  static constexpr float small = 1e6f;
  float& largest;  // of the angles so far
  bool may_be_large;

  GW_DEVICE float sin(float x) const { return ptx::sin(within_a_turn(x)); }
  GW_DEVICE float cos(float x) const { return ptx::cos(within_a_turn(x)); }

 private:
  // A float of 2 pi is too short, so it is taken as a sum of two (Cody and Waite).
  GW_DEVICE float within_a_turn(float x) const {
    largest = ptx::maximum(largest, abs(x));
    if (may_be_large && abs(x) > small && abs(x) < infinity()) x = of_a_large_angle(x);
    constexpr float rounder = 12582912.0f;  // 1.5 * 2^23: a sum with it has no bits left for a fraction
    const float turns = ptx::fma(x, 0.159154943f, rounder) - rounder;
    return ptx::fma(turns, -3.01991598e-7f, ptx::fma(turns, -6.28318501f, x));
  }

  // x is a whole number times 2^e. Of 2^e / (2 pi), only the fraction then counts, and 64 bits of that are enough
  // (Payne and Hanek). The words hold the bits of 1 / (2 pi).
  static GW_DEVICE float of_a_large_angle(float x) {
    constexpr u64 first = 0x28BE60DB9391054A, second = 0x7F09D5F47D4D3770, third = 0x36D8A5664F10E410;
    const u32 bits = ptx::float_bits(x), whole = (bits & 0x7FFFFF) | 0x800000, end = (bits >> 23 & 0xFF) - 150 + 64;
    const u64 high = end < 64 ? 0 : end < 128 ? first : second, low = end < 64 ? first : end < 128 ? second : third;
    const u64 fraction = high << end % 64 | low >> 1 >> (63 - end % 64);
    const float angle = float(int(whole * fraction >> 32)) * (6.28318531f / 4294967296.0f);
    return x < 0.0f ? -angle : angle;
  }
};

// Moves each of a lane's values one place toward the first, and puts `last` at the end.
template <int Rows, int Cols>
GW_DEVICE void rotate(Values<Rows, Cols>& values, float last) {
  values = values.from([&](int strip, int i) {
    return i + 1 < values.count ? values.at[strip][i + 1] : strip + 1 < values.strips ? values.at[strip + 1][0] : last;
  });
}

template <int Rows, int Cols, int N>
GW_DEVICE void rotate(Results<Values<Rows, Cols>, N>& all, const Results<float, N>& last) {
#pragma unroll
  for (int r = 0; r < N; ++r) rotate(all.at[r], last[r]);
}

// An operand's element for this turn of a loop over a lane's values.
template <int Count, class T>
GW_DEVICE T take(const T& uniform, int) {
  return uniform;
}

template <int Count, int Rows, class T>
GW_DEVICE T take(RowValues<Rows, T>& values, int turn) {
  T taken = values.at[0][0];
#pragma unroll
  for (int r = 1; r < Rows / 8; ++r) {
    const T other = values.at[r / 2][r % 2];
    if (turn / Count * 2 + turn / 2 % 2 >= r) taken = other;
  }
  return taken;
}

template <int Count, int Rows, int Cols>
GW_DEVICE float take(Values<Rows, Cols>& values, int) {
  const float first = values.at[0][0];
  rotate(values, first);
  return first;
}

// `map`, for an epilogue that takes Angles first. If one was large, the lane does its elements again. To keep the code
// short that is a real loop. Registers cannot be indexed, so the values rotate through the first place.
template <auto Epilogue, int Rows, int Cols, class... Operands>
GW_DEVICE auto map_periodic(Patch<Rows, Cols> at, Operands... operands) {
  float largest = 0.0f;
  auto all = map<Epilogue>(at, Angles{largest, false}, operands...);
  if (__builtin_expect(largest <= Angles::small, 1)) return all;
#pragma unroll 1
  for (int turn = 0; turn < Rows / 16 * Cols / 2; ++turn) {
    rotate(all, Epilogue(Angles{largest, true}, take<Cols / 2>(operands, turn)...));
  }
  return all;
}

}  // namespace gw
