// The sample's memory and clock, on the current GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

class Device {
 public:
  Device() { require(cudaStreamCreate(&stream_)); }
  Device(const Device&) = delete;

  ~Device() {
    for (void* each : memory_) cudaFree(each);
    cudaStreamDestroy(stream_);
  }

  cudaStream_t stream() const { return stream_; }

  std::string name() const {
    cudaDeviceProp properties;
    require(cudaGetDeviceProperties(&properties, 0));
    return properties.name;
  }

  // Together they are several times any L2.
  static size_t copies_for_cold_cache(size_t bytes) { return std::clamp<size_t>(200'000'000 / (bytes + 1) + 1, 2, 32); }

  void* upload(const std::vector<char>& from) {
    require(cudaMalloc(&memory_.emplace_back(), from.size()));
    require(cudaMemcpy(memory_.back(), from.data(), from.size(), cudaMemcpyHostToDevice));
    return memory_.back();
  }

  void download(std::vector<char>& to, const void* from) {
    require(cudaMemcpy(to.data(), from, to.size(), cudaMemcpyDeviceToHost));
  }

  // The median time of one call. They run in a graph, which keeps the host's own time out of it.
  template <class Call>
  double microseconds(size_t copies, Call call) {
    const size_t calls = (8 + copies - 1) / copies * copies;
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    require(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (size_t i = 0; i < calls; ++i) call(i % copies);
    require(cudaStreamEndCapture(stream_, &graph));
    require(cudaGraphInstantiate(&runnable, graph, 0));

    cudaEvent_t start, end;
    require(cudaEventCreate(&start));
    require(cudaEventCreate(&end));
    std::this_thread::sleep_for(std::chrono::milliseconds(200));  // a card that has just worked is slower
    std::vector<float> times(9);
    for (float& time : times) {
      require(cudaEventRecord(start, stream_));
      require(cudaGraphLaunch(runnable, stream_));
      require(cudaEventRecord(end, stream_));
      require(cudaEventSynchronize(end));
      require(cudaEventElapsedTime(&time, start, end));
    }
    cudaEventDestroy(start), cudaEventDestroy(end), cudaGraphExecDestroy(runnable), cudaGraphDestroy(graph);
    std::sort(times.begin(), times.end());
    return times[times.size() / 2] * 1000.0 / calls;
  }

 private:
  static void require(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
  }

  cudaStream_t stream_ = nullptr;
  std::vector<void*> memory_;
};

}  // namespace
