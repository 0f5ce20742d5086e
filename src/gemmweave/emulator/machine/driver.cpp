// The driver's entry points that the launcher calls, with the limits that the real ones enforce, and the
// few calls by which Python sets the machine up.
#include "driver.h"

#include "machine.hpp"

namespace gw::ptx {
namespace {

enum Result { success = 0, invalid_value = 1, launch_failed = 719 };
int launches = 0;
thread_local std::vector<void*> contexts;

int refuse(const char* problem) {
  machine.fault = problem;
  return invalid_value;
}

int launch_kernel(const gw_launch_config* config, void* function, void** parameters, void**) {
  Launch launch = {reinterpret_cast<void (*)(const void*)>(function), parameters[0], int(config->grid[0]),
                   int(config->block[0]), int(config->shared_bytes)};
  for (u32 i = 0; i < config->attribute_count; ++i) {
    launch.dependent |= config->attributes[i].id == GW_ATTRIBUTE_DEPENDENT_LAUNCH;
    if (config->attributes[i].id == GW_ATTRIBUTE_CLUSTER) launch.cluster = config->attributes[i].value.words[0];
  }
  if (contexts.empty() || contexts.back() != &machine) return refuse("a launch without the kernel's context");
  if (launch.blocks < 1 || launch.threads > 1024 || launch.threads % 32 != 0)
    return refuse("a launch of an illegal size");
  if (launch.cluster > 8 || launch.blocks % launch.cluster != 0) return refuse("a grid of no whole clusters");
  ++launches;
  return run(launch) ? success : launch_failed;
}

int encode_tensor_map(void* map, int type, u32 rank, void* data, const uint64_t* sizes, const uint64_t* strides,
                      const u32* box, const u32*, int, int swizzle, int, int) {
  static_assert(sizeof(EncodedMap) <= sizeof(TensorMap));
  if (rank < 3 || rank > 4 || box[2] != 1 || box[rank - 1] != 1)
    return refuse("the emulator's tensor maps have three or four axes, and boxes of two");
  const bool rounds = type == 11;
  EncodedMap encoded = {static_cast<u8*>(data), {1, 1, 1, 1},  {},    rank, {box[0], box[1]},
                        rounds ? 4 : 1 << type, 16 << swizzle, rounds};
  std::copy_n(sizes, rank, encoded.sizes);
  std::copy_n(strides, rank - 1, encoded.strides);
  if (reinterpret_cast<u64>(map) % 64 || reinterpret_cast<u64>(data) % 16) return refuse("a misaligned tensor map");
  for (u32 axis = 0; axis < rank; ++axis) {
    if (sizes[axis] == 0 || sizes[axis] > 1ull << 32) return refuse("a tensor map's size is out of range");
    if (box[axis] == 0 || box[axis] > 256) return refuse("a tensor map's box is out of range");
    if (axis + 1 < rank && (strides[axis] % 16 || strides[axis] >> 40))
      return refuse("a tensor map's stride is illegal");
  }
  if (box[0] * encoded.element_bytes != encoded.swizzle)
    return refuse("a tensor map's box is not as wide as its swizzle");
  std::memcpy(map, &encoded, sizeof encoded);
  return success;
}

int get_context(void** context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return success;
}

int push_context(void* context) {
  contexts.push_back(context);
  return success;
}

int pop_context(void** context) {
  get_context(context);
  contexts.pop_back();
  return success;
}

// A context is any address. Those within the machine are on its device, 0, and all others on another.
int get_device(int* device) {
  *device = reinterpret_cast<u64>(contexts.back()) - reinterpret_cast<u64>(&machine) >= sizeof machine;
  return success;
}

}  // namespace

extern "C" {

void gw_emulator_driver(gw_driver* driver) {
  constexpr int version = 13020;  // one whose tensor maps the launcher leaves alone, since these have their own layout
  *driver = {launch_kernel, encode_tensor_map, get_context, push_context, pop_context,
             get_device,    &machine,          0,           version};
}

void gw_emulator_reset(int late) {
  machine.late = late;
  machine.ranges.clear();
  machine.fault.clear();
}

void gw_emulator_allow(const u8* low, const u8* high, int writable) {
  machine.ranges.push_back({low, high, writable != 0});
}
const char* gw_emulator_fault() { return machine.fault.c_str(); }
int gw_emulator_launches() { return launches; }
}

}  // namespace gw::ptx
