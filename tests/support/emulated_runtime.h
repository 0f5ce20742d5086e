// As much of the CUDA runtime as an export and its sample use, on the emulator. A captured call runs at once.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <ptx/ptx.cuh>
#include "support/driver.h"

extern "C" void gw_emulator_driver(gw_driver*);
extern "C" void gw_emulator_allow(const void* low, const void* high, int writable);
extern "C" const char* gw_emulator_fault();

#define CUDART_VERSION 13000
enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver = -9,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInvalidDeviceFunction,
  cudaErrorNoDevice
};
enum {
  cudaEnableDefault,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaStreamCaptureModeGlobal
};
enum { cudaDevAttrMultiProcessorCount = 4, cudaDevAttrMaxSharedMemoryPerBlockOptin = 232448 };  // their values too

using cudaStream_t = struct CUstream_st*;
using cudaGraph_t = int;
using cudaGraphExec_t = int;
using cudaEvent_t = int;
using cudaLaunchAttribute = gw_launch_attribute;
using dim3 = uint32_t;

struct cudaLaunchConfig_t {
  dim3 grid, block, shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attributes;
  uint32_t attribute_count;
};
struct cudaFuncAttributes {
  int maxThreadsPerBlock;
};
struct cudaDeviceProp {
  const char* name = "the emulator";
};

inline const gw_driver& emulator() {
  static const gw_driver driver = [] {
    gw_driver made;
    gw_emulator_driver(&made);
    made.push_context(made.context);
    return made;
  }();
  return driver;
}

inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, void* kernel, void** parameters) {
  const gw_launch_config config = {{c->grid}, {c->block}, c->shared_bytes, nullptr, c->attributes, c->attribute_count};
  return cudaError_t(emulator().launch_kernel(&config, kernel, parameters, nullptr));
}

inline cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, int, int) {
  *address = std::strcmp(name, "cuCtxGetCurrent") ? (void*)emulator().encode_tensor_map : (void*)emulator().get_context;
  return cudaSuccess;
}

inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = std::aligned_alloc(256, bytes / 256 * 256 + 256);
  gw_emulator_allow(*memory, (char*)*memory + bytes, /*writable=*/1);
  return cudaSuccess;
}

inline cudaError_t cudaMemset2DAsync(char* first, size_t pitch, int value, size_t width, size_t height, cudaStream_t) {
  for (size_t row = 0; row < height; ++row) std::memset(first + row * pitch, value, width);
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return gw_emulator_fault(); }

#define cudaMemcpy(to, from, bytes, kind) (std::memcpy(to, from, bytes), cudaSuccess)
#define cudaFuncGetAttributes(probe, kernel) ((probe)->maxThreadsPerBlock = 64, cudaSuccess)
#define cudaDeviceGetAttribute(value, attribute, device) (*(value) = attribute, cudaSuccess)
#define cudaDriverGetVersion(into) (*(into) = emulator().version, cudaSuccess)
#define cudaEventElapsedTime(time, ...) (*(time) = 0, cudaSuccess)
#define GW_NOTHING(name) \
  inline cudaError_t name(...) { return cudaSuccess; }
GW_NOTHING(cudaGetDevice)
GW_NOTHING(cudaSetDevice)
GW_NOTHING(cudaGetDeviceProperties)
GW_NOTHING(cudaFuncSetAttribute)
GW_NOTHING(cudaFree)
GW_NOTHING(cudaStreamCreate)
GW_NOTHING(cudaStreamDestroy)
GW_NOTHING(cudaStreamBeginCapture)
GW_NOTHING(cudaStreamEndCapture)
GW_NOTHING(cudaGraphInstantiate)
GW_NOTHING(cudaGraphLaunch)
GW_NOTHING(cudaGraphDestroy)
GW_NOTHING(cudaGraphExecDestroy)
GW_NOTHING(cudaEventCreate)
GW_NOTHING(cudaEventRecord)
GW_NOTHING(cudaEventSynchronize)
GW_NOTHING(cudaEventDestroy)
