// Where the work runs: on this thread's CPU, or on a SYCL queue.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>

#ifdef WITH_SYCL
#include <oneapi/dnnl/dnnl_sycl.hpp>
#elif DNNL_CPU_RUNTIME == DNNL_RUNTIME_SYCL
#error "This oneDNN runs on SYCL. Switch on the project's SYCL option, or use a build of oneDNN for OpenMP or TBB."
#endif

#include "status.hpp"

namespace {

struct Dims {
  int64_t batches, rows, cols;

  int64_t count() const { return batches * rows * cols; }
  bool operator==(const Dims& other) const {
    return batches == other.batches && rows == other.rows && cols == other.cols;
  }
};

using Arguments = std::unordered_map<int, dnnl::memory>;

#ifdef WITH_SYCL

// Each piece of work waits for the one before, so the queue need not be in order.
class Queue {
 public:
  using Identity = std::pair<sycl::device, sycl::context>;

  explicit Queue(void* given) : queue_(checked(given)) {}

  Identity identity() const { return {queue_.get_device(), queue_.get_context()}; }
  dnnl::engine new_engine() const { return dnnl::sycl_interop::make_engine(queue_.get_device(), queue_.get_context()); }

  static dnnl::memory memory(const dnnl::memory::desc& layout, const dnnl::engine& engine, void* data) {
    return dnnl::sycl_interop::make_memory(layout, engine, dnnl::sycl_interop::memory_kind::usm, data);
  }

  void begin(const dnnl::engine& engine) {
    stream_ = dnnl::sycl_interop::make_stream(engine, queue_);
    last_ = queue_.ext_oneapi_submit_barrier();
  }

  void execute(const dnnl::primitive& primitive, const Arguments& arguments) {
    last_ = dnnl::sycl_interop::execute(primitive, stream_, arguments, {last_});
  }

  template <class Work>
  void for_each(Dims dims, Work work) {
    last_ = queue_.parallel_for(sycl::range<3>(dims.batches, dims.rows, dims.cols), last_,
                                [=](sycl::id<3> at) { work(at[0], at[1], at[2]); });
  }

 private:
  static sycl::queue checked(void* given) {
    if (!given) fail(Status::invalid_argument, "queue is null; in a SYCL build it points to a sycl::queue");
    return *static_cast<sycl::queue*>(given);
  }

  sycl::queue queue_;
  dnnl::stream stream_;
  sycl::event last_;
};

#else

class Queue {
 public:
  using Identity = int;

  explicit Queue(void* given) {
    if (given) fail(Status::invalid_argument, "queue must be null, since this is no SYCL build");
  }

  Identity identity() const { return 0; }
  dnnl::engine new_engine() const { return {dnnl::engine::kind::cpu, 0}; }

  static dnnl::memory memory(const dnnl::memory::desc& layout, const dnnl::engine& engine, void* data) {
    return {layout, engine, data};
  }

  void begin(const dnnl::engine& engine) { stream_ = dnnl::stream(engine); }

  void execute(const dnnl::primitive& primitive, const Arguments& arguments) {
    primitive.execute(stream_, arguments);
    stream_.wait();
  }

  template <class Work>
  void for_each(Dims dims, Work work) {
#ifdef _OPENMP
#pragma omp parallel for if (dims.count() > 4096)
#endif
    for (int64_t line = 0; line < dims.batches * dims.rows; ++line) {
      const int64_t batch = line / dims.rows, row = line % dims.rows;
      for (int64_t col = 0; col < dims.cols; ++col) work(batch, row, col);
    }
  }

 private:
  dnnl::stream stream_;
};

#endif

}  // namespace
