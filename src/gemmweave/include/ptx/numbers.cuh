// Conversions, and the arithmetic that has an instruction of its own.
#pragma once

namespace gw::ptx {

// Two floats rounded to T, the first in the low bits. FP8 saturates.
template <class T>
GW_DEVICE u32 pack(float low, float high) {
  if constexpr (sizeof(T) == 1) {
    u16 pair;
    if constexpr (same<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    if constexpr (same<T, e5m2>) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
  } else {
    u32 pair;
#if GW_ARCH >= 80
    if constexpr (same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    if constexpr (same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    static_assert(same<T, f16>, "Turing converts to fp16 only");
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
  }
}

GW_DEVICE u32 float_bits(float value) { return __float_as_uint(value); }
GW_DEVICE float bits_float(u32 bits) { return __uint_as_float(bits); }

GW_DEVICE float widen(float value) { return value; }
GW_DEVICE float widen(mask value) { return value.bits & 1; }
GW_DEVICE float widen(boolean value) { return value.bits != 0; }
GW_DEVICE float widen(int32 value) { return __int2float_rn(value.bits); }
GW_DEVICE float widen(int64 value) { return __ll2float_rn(value.bits); }
GW_DEVICE float widen(bf16 value) { return bits_float(u32(value.bits) << 16); }

GW_DEVICE float widen(tf32 value) { return bits_float(value.bits); }

GW_DEVICE float widen(e8m0 value) {  // 0 is 2^-127, and 255 is NaN
  return bits_float(u32(value.bits) << 23 | (value.bits == 0 || value.bits == 255) << 22);
}

// A float's bits, rounded to the nearest TF32 as TMA rounds them.
GW_DEVICE u32 round_to_tf32(u32 bits) {
#if GW_ARCH >= 90
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bits_float(bits)));
  return bits;
#else
  return bits_float(bits) == bits_float(bits) ? bits + 0xFFF + (bits >> 13 & 1) & tf32::kept : 0x7FFFFFFF;
#endif
}

GW_DEVICE float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

GW_DEVICE float widen(e5m2 value) { return widen(f16{u16(value.bits << 8)}); }

GW_DEVICE float widen(e4m3 value) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(value.bits)));
  return widen(f16{u16(pair)});
}

// Toward zero. It saturates, and NaN gives 0.
template <class T>
GW_DEVICE T truncate(float x) {
  if constexpr (same<T, int32>) return {__float2int_rz(x)};
  if constexpr (same<T, int64>) return {x == x ? __float2ll_rz(x) : 0};
}

// Unlike fmaxf and fminf, these two give NaN if either operand is NaN. They count -0 as less than +0.
#if GW_ARCH >= 80
GW_DEVICE float maximum(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

GW_DEVICE float minimum(float a, float b) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}
#else
GW_DEVICE float maximum(float a, float b) { return a != a || b != b ? bits_float(0x7FFFFFFF) : fmaxf(a, b); }
GW_DEVICE float minimum(float a, float b) { return a != a || b != b ? bits_float(0x7FFFFFFF) : fminf(a, b); }
#endif

// ReLU and `pack` in one instruction, which ptxas does not find by itself after a wgmma. NaN stays NaN.
template <class T>
GW_DEVICE u32 pack_relu(float low, float high) {
  if constexpr (GW_ARCH >= 80 && is_16_bit<T>) {
    u32 pair;
    if constexpr (same<T, f16>) asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    if constexpr (same<T, bf16>) asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  } else {
    return pack<T>(maximum(low, 0.0f), maximum(high, 0.0f));
  }
}

// 1 for each of two 16-bit floats that is not zero, or else 0. A `where` then takes the predicates, so that this is one
// instruction for both. Zero has the same bits in fp16 and in bf16.
GW_DEVICE void are_nonzero(u32 pair, float& low, float& high) {
  u32 first, second;
  asm("{ .reg .pred p, q; setp.neu.f16x2 p|q, %2, %3; selp.u32 %0, 1, 0, p; selp.u32 %1, 1, 0, q; }"
      : "=r"(first), "=r"(second)
      : "r"(pair), "r"(0));
  low = first ? 1.0f : 0.0f, high = second ? 1.0f : 0.0f;
}

// Two instructions. Written as a choice, it often compiles to three.
GW_DEVICE float scale_if_negative(float x, float scale) {
  asm("{ .reg .pred p; setp.lt.f32 p, %0, 0f00000000; @p mul.f32 %0, %0, %1; }" : "+f"(x) : "f"(scale));
  return x;
}

// The compiler never fuses this with the product that gave `a`, so a - a is 0 however `a` was computed.
GW_DEVICE float subtract(float a, float b) { return __fsub_rn(a, b); }

GW_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
GW_DEVICE float magnitude(float x) { return fabsf(x); }

// Within two ulps. The exact quotient calls a subroutine, and a call serialises every wgmma in the kernel.
GW_DEVICE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GW_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

GW_DEVICE float rsqrt(float x) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

GW_DEVICE float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Between 0.5 and 2 its error is absolute, and up to 2^-22.
template <bool MayBeSubnormal = true>  // which takes three more instructions
GW_DEVICE float log2(float x) {
  if constexpr (MayBeSubnormal) asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  if constexpr (!MayBeSubnormal) asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Between -pi and pi, these two are within 2^-20.
GW_DEVICE float sin(float x) {
  asm("sin.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

GW_DEVICE float cos(float x) {
  asm("cos.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

GW_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace gw::ptx
