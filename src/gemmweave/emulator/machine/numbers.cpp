// Conversions between fp32 and the narrow floating-point formats.
#include "numbers.hpp"

#include "machine.hpp"

namespace gw::ptx {

constexpr Type type_of[] = {Type::fp16, Type::bf16, Type::e4m3, Type::e5m2};  // in the order of Format

float decode(Format format, u32 bits) {
  if (format == Format::tf32) return bits_float(bits & tf32::kept);  // the tensor cores truncate
  return load(type_of[int(format)], reinterpret_cast<char*>(&bits), 0);
}

u32 encode(Format format, float value) {
  u32 bits = 0;
  store(type_of[int(format)], reinterpret_cast<char*>(&bits), 0, value);
  return bits;
}

}  // namespace gw::ptx
