// Picks the kernels for the card and the call at hand, and launches them through the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <iterator>
#include <mutex>

#include "call.hpp"

#define GW_LINKAGE static
#include "launcher.c"

namespace {

// What kernels assume of a port: which axis is contiguous, and the alignment of its address and other strides.
struct Layout {
  enum Order { any, row, col } order;
  int alignment;

  bool suits(const Port& port) const {
    if (order == any) return true;
    const auto [step, pitch] = order == row ? std::pair(port.col_stride, port.row_stride)  //
                                            : std::pair(port.row_stride, port.col_stride);
    const int64_t run = order == row ? port.cols : port.rows, size = size_of(port.type);
    const auto usable = [&](int64_t stride) {  // TMA takes strides under 2^40 bytes
      return stride >= 0 && stride * size < int64_t(1) << 40 && stride * size % alignment == 0;
    };
    return port.rows > 0 && port.cols > 0 && (step == 1 || run == 1) && usable(pitch) &&
           (port.kind == Port::table || usable(port.batch_stride)) &&
           reinterpret_cast<uintptr_t>(port.data) % alignment == 0 &&
           ((port.kind != Port::output && port.kind != Port::total) || usable(run));
  }
};

// Kernels for all sizes, and what they need of a call and a card.
struct Case {
  const Layout* layouts;  // one for each port
  int64_t depth;          // the only K that they serve, or GW_RUN_TIME
  int shared_bytes;
  gw_recipe recipe;
};

// The cases of one architecture, the fastest first.
struct Architecture {
  const Case* cases;
  size_t count;
};

// A build holds code for several architectures, and the driver picks the image that suits the card, perhaps by
// compiling an older one's PTX. The host must then launch that architecture's kernels. To learn which it is, it asks
// for the launch bound of an empty kernel, the probe, which is different in each image.
struct Builds {
  const void* probe;
  const Architecture* architectures;
  const char* names;
};

inline void require(int error, const char* what) {
  if (error == cudaSuccess) return;
  if (error == cudaErrorInsufficientDriver) {
    fail(Status::unsupported_device, "%s: this build needs an NVIDIA driver for CUDA %d.0 or later", what,
         CUDART_VERSION / 1000);
  }
  const bool foreign =
      error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction || error == cudaErrorNoDevice;
  fail(foreign ? Status::unsupported_device : Status::device_error, "%s: %s", what,
       cudaGetErrorString(cudaError_t(error)));
}

template <class Function>
void find_in_driver(Function& function, const char* name) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  require(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault), name);
#else
  require(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault), name);
#endif
  if (!address) fail(Status::unsupported_device, "the driver has no %s; update it", name);
  function = reinterpret_cast<Function>(address);
}

// The launcher's call for cuLaunchKernelEx. The runtime's own takes a kernel's address, and loads it when needed.
inline int launch_by_runtime(const gw_launch_config* given, void* kernel, void** parameters, void**) {
  static_assert(sizeof(gw_launch_attribute) == sizeof(cudaLaunchAttribute));
  if (given->shared_bytes > 48 * 1024) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (const cudaError_t error = cudaFuncSetAttribute(kernel, limit, int(given->shared_bytes))) return error;
  }
  const cudaLaunchConfig_t config = {dim3(given->grid[0]),
                                     dim3(given->block[0]),
                                     given->shared_bytes,
                                     cudaStream_t(given->stream),
                                     reinterpret_cast<cudaLaunchAttribute*>(given->attributes),
                                     given->attribute_count};
  return cudaLaunchKernelExC(&config, kernel, parameters);
}

// What is asked once of each device.
struct Card {
  int ordinal, sms, shared_bytes;
  int place;  // among the architectures, which all of a library's phases have alike
  gw_driver driver;

  static const Card& current(const Builds& builds) {
    static Card cards[64];
    static std::mutex mutex;
    int ordinal = 0;
    require(cudaGetDevice(&ordinal), "finding the current device");
    if (size_t(ordinal) >= std::size(cards)) fail(Status::unsupported_device, "only the first 64 devices can be used");
    const std::lock_guard<std::mutex> lock(mutex);
    if (!cards[ordinal].sms) cards[ordinal] = query(ordinal, builds);
    return cards[ordinal];
  }

  static Card query(int ordinal, const Builds& builds) {
    Card card = {ordinal, 0, 0, 0, {}};
    card.driver.launch_kernel = launch_by_runtime;
    require(cudaDriverGetVersion(&card.driver.version), "asking for the driver's version");
    require(cudaDeviceGetAttribute(&card.sms, cudaDevAttrMultiProcessorCount, ordinal), "counting SMs");
    require(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal), "a query");
    find_in_driver(card.driver.encode_tensor_map, "cuTensorMapEncodeTiled");
    find_in_driver(card.driver.get_context, "cuCtxGetCurrent");
    cudaFuncAttributes probe = {};
    require(cudaFuncGetAttributes(&probe, builds.probe), "the library was not built for this GPU");
    card.place = probe.maxThreadsPerBlock / 32 - 2;
    if (card.place < 0) fail(Status::unsupported_device, "the program has kernels only for %s", builds.names);
    return card;
  }
};

// A call that is not empty, with its kernels.
template <size_t N>
class Launch {
 public:
  Launch(const Call<N>& call, const Builds& builds)
      : call_(call), card_(Card::current(builds)), recipe_(choose(builds)) {
    call.check_launches();
  }

  size_t workspace_bytes() const {
    const int64_t bytes = gw_workspace_bytes(&recipe_, call_.rows(), call_.batches());
    check(bytes < 0 ? int(bytes) : GW_SUCCESS);
    return size_t(bytes);
  }

  void run(cudaStream_t stream, void* workspace) const {
    const size_t needed = workspace_bytes();
    gw_driver driver = card_.driver;
    check(driver.get_context(&driver.context));
    if (!driver.context) {  // a new thread, and tensor maps need a context
      check(cudaSetDevice(card_.ordinal));
      check(driver.get_context(&driver.context));
    }
    call_.for_each_launch([&](const std::array<Port, N>& given) {
      gw_port ports[N];
      for (size_t i = 0; i < N; ++i) {
        ports[i].tensor = {given[i].data, given[i].batch_stride, given[i].row_stride, given[i].col_stride};
        if (given[i].kind == Port::scalar) ports[i].scalar = given[i].number;
      }
      const gw_call launch = {ports,     call_.rows(),    call_.batches(),      stream,
                              workspace, int64_t(needed), int32_t(call_.depth), card_.sms};
      check(gw_launch(&driver, &recipe_, &launch));
    });
  }

 private:
  const gw_recipe& choose(const Builds& builds) const {
    const auto [cases, count] = builds.architectures[card_.place];
    for (const Case* each = cases; each != cases + count; ++each) {
      bool suits =
          each->shared_bytes <= card_.shared_bytes && (each->depth == GW_RUN_TIME || each->depth == call_.depth);
      call_.for_each_launch([&](const std::array<Port, N>& ports) {
        for (size_t i = 0; i < N && suits; ++i) suits = each->layouts[i].suits(ports[i]);
      });
      if (suits) return each->recipe;
    }
    fail(Status::unsupported_device, "this GPU has too little shared memory; add its architecture to the build");
  }

  static void check(int status) {
    if (status < 0) fail(Status::invalid_argument, "too many rows or batches for one call");
    require(status, "the launch failed");
  }

  const Call<N>& call_;
  const Card& card_;
  const gw_recipe& recipe_;
};

template <size_t N>
void zero_reductions(const Call<N>& call, cudaStream_t stream) {
  call.for_each_reduction_of_nothing([&](Type type, char* first, int64_t count, int64_t stride) {
    char* const lowest = first + size_of(type) * std::min<int64_t>(0, stride * (count - 1));
    const size_t pitch = size_of(type) * std::max<size_t>(std::llabs(stride), 1);
    require(cudaMemset2DAsync(lowest, pitch, 0, size_of(type), count, stream), "clearing a reduction");
  });
}

}  // namespace
