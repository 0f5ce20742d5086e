// The element types, and how values round to them. It stands alone, since gemmweave's emulator and every exported
// project share it.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace {

enum class Type { fp16, bf16, e4m3, e5m2, fp32, uint8, int32, int64 };

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

// A binary floating-point format. The FP8 ones saturate.
struct Format {
  int bytes, fraction_bits, bias;
  float largest;
};

// In the order of Type.
constexpr Format formats[] = {
    {2, 10, 15, 65504.0f},          // fp16
    {2, 7, 127, 0x1.FEp127f},       // bf16
    {1, 3, 7, 448.0f},              // e4m3
    {1, 2, 15, 57344.0f},           // e5m2
    {4, 23, 127, 0x1.FFFFFEp127f},  // fp32
    {1, 0, 0, 255.0f},              // uint8, of which only the size counts
    {4, 31, 1, 0x1p31f},            // int32
    {8, 63, 1, 0x1p63f},            // int64
};

constexpr Format format_of(Type type) { return formats[int(type)]; }
constexpr int size_of(Type type) { return format_of(type).bytes; }

// These two pass NaN on, and count -0 as less than +0.
template <class A, class B>
auto larger(A a, B b) {
  return a > b || a != a || (a == b && std::signbit(b)) ? a : b;
}

template <class A, class B>
auto smaller(A a, B b) {
  return a < b || a != a || (a == b && std::signbit(a)) ? a : b;
}

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// decode and encode are for the types narrower than fp32. They move the bits to where fp32 has them, and change the
// exponent's bias. bf16 has fp32's exponent, so only the others need care with subnormal numbers.
template <Type T>
float decode(uint32_t bits) {
  constexpr Format format = format_of(T);
  constexpr uint32_t sign = 1u << (8 * format.bytes - 1), special = sign - (1u << format.fraction_bits);
  const uint32_t rest = bits & (sign - 1), widened = rest << (23 - format.fraction_bits);
  const uint32_t rebias = uint32_t(127 - format.bias) << 23;
  float size = same_bits<float>(widened + rebias);
  if (T != Type::bf16 && rest >> format.fraction_bits == 0) size = 2 * size - same_bits<float>(rebias + (1u << 23));
  if (T == Type::e4m3 ? rest == sign - 1 : rest >= special) size = rest == special ? infinity : not_a_number;
  return bits & sign ? -size : size;
}

// Rounds to nearest, and ties to even.
template <Type T>
uint32_t encode(float value) {
  constexpr Format format = format_of(T);
  constexpr int dropped = 23 - format.fraction_bits;
  constexpr uint32_t sign = 1u << (8 * format.bytes - 1), special = sign - (1u << format.fraction_bits);
  constexpr uint32_t rebias = uint32_t(127 - format.bias) << 23;
  if (value != value) return sign - 1;
  const float size = format.bytes == 1 ? smaller(std::fabs(value), format.largest) : std::fabs(value);
  uint32_t bits = same_bits<uint32_t>(size);
  if (T != Type::bf16 && bits < rebias + (1u << 23)) {  // subnormal: adding a large number does the rounding
    const uint32_t large = rebias + (uint32_t(dropped + 1) << 23);
    bits = same_bits<uint32_t>(size + same_bits<float>(large)) - large;
  } else {
    bits = (bits - rebias + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    if (format.bytes == 2 && bits > special) bits = special;
  }
  return std::signbit(value) ? bits | sign : bits;
}

inline float load(Type type, const char* data, int64_t index) {
  switch (type) {
    case Type::fp16:
      return decode<Type::fp16>(reinterpret_cast<const uint16_t*>(data)[index]);
    case Type::bf16:
      return decode<Type::bf16>(reinterpret_cast<const uint16_t*>(data)[index]);
    case Type::e4m3:
      return decode<Type::e4m3>(uint8_t(data[index]));
    case Type::e5m2:
      return decode<Type::e5m2>(uint8_t(data[index]));
    case Type::uint8:
      return uint8_t(data[index]);
    case Type::int32:
      return float(reinterpret_cast<const int32_t*>(data)[index]);
    case Type::int64:
      return float(reinterpret_cast<const int64_t*>(data)[index]);
    default:
      return reinterpret_cast<const float*>(data)[index];
  }
}

inline void store(Type type, char* data, int64_t index, float value) {
  switch (type) {
    case Type::fp16:
      reinterpret_cast<uint16_t*>(data)[index] = uint16_t(encode<Type::fp16>(value));
      break;
    case Type::bf16:
      reinterpret_cast<uint16_t*>(data)[index] = uint16_t(encode<Type::bf16>(value));
      break;
    case Type::e4m3:
      data[index] = char(encode<Type::e4m3>(value));
      break;
    case Type::e5m2:
      data[index] = char(encode<Type::e5m2>(value));
      break;
    case Type::uint8:
      data[index] = char(int(value));
      break;
    case Type::int32:
      reinterpret_cast<int32_t*>(data)[index] = int32_t(value);
      break;
    case Type::int64:
      reinterpret_cast<int64_t*>(data)[index] = int64_t(value);
      break;
    default:
      reinterpret_cast<float*>(data)[index] = value;
  }
}

}  // namespace
