// Written against example 44's interface alone, for 32-256-128-64 with leaky ReLUs. All values are 1 or -1.
#include <cuda_fp16.h>

#include <cstdio>
#include <thread>
#include <vector>

#include "cutlass_irrelevant.h"

static void* filled(size_t count, float value) {
  const std::vector<__half> host(count, __float2half(value));
  void* device = nullptr;
  cudaMalloc(&device, 2 * count);
  cudaMemcpy(device, host.data(), 2 * count, cudaMemcpyHostToDevice);
  return device;
}

int main() {
  const int M = 100, Batch = 2;
  for (const int K0 : {32, 48}) {
    void* const y = filled(Batch * M * 64, 0);
    const Fused3xGemm_256_128_64_Params param = {M,
                                                 K0,
                                                 Batch,
                                                 filled(Batch * M * K0, 1),
                                                 filled(Batch * 256 * K0, -1),
                                                 nullptr,
                                                 1.0f / 16,
                                                 nullptr,
                                                 filled(Batch * 128 * 256, 1),
                                                 nullptr,
                                                 1.0f / 256,
                                                 nullptr,
                                                 filled(Batch * 64 * 128, 1),
                                                 nullptr,
                                                 0.5f,
                                                 y};
    std::thread([&] { one_api(static_cast<const Param&>(param), 80, nullptr); }).join();
    __half last;
    cudaMemcpy(&last, static_cast<__half*>(y) + Batch * M * 64 - 1, 2, cudaMemcpyDeviceToHost);
    std::printf("%g\n", __half2float(last));
  }
}
