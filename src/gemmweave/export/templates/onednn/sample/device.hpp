// The sample's memory and clock: the host's, or those of the default SYCL device.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <list>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef WITH_SYCL
#include <sycl/sycl.hpp>
#endif

namespace {

class Device {
 public:
  static size_t copies_for_cold_cache(size_t) { return 1; }

  // The median time of one call, after the first.
  template <class Call>
  double microseconds(size_t, Call call) {
    std::vector<double> times;
    while (times.size() < 6) {
      const auto start = std::chrono::steady_clock::now();
      call(0);
      wait();
      times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(times.begin() + 1, times.end());
    return times[3];
  }

#ifdef WITH_SYCL
  ~Device() {
    for (void* each : memory_) sycl::free(each, queue_);
  }

  void* stream() { return &queue_; }
  std::string name() const { return "SYCL, " + queue_.get_device().get_info<sycl::info::device::name>(); }
  void download(std::vector<char>& to, const void* from) { queue_.memcpy(to.data(), from, to.size()).wait(); }

  void* upload(const std::vector<char>& from) {
    memory_.push_back(sycl::aligned_alloc_device(64, from.size() + 1, queue_));
    if (!memory_.back()) throw std::runtime_error("the device is out of memory");
    queue_.memcpy(memory_.back(), from.data(), from.size()).wait();
    return memory_.back();
  }

 private:
  void wait() { queue_.wait_and_throw(); }

  sycl::queue queue_;
  std::vector<void*> memory_;
#else
  void* stream() { return nullptr; }
  std::string name() const { return "the CPU"; }
  void download(std::vector<char>& to, const void* from) {
    std::copy_n(static_cast<const char*>(from), to.size(), to.data());
  }
  void* upload(const std::vector<char>& from) { return memory_.emplace_back(from).data(); }

 private:
  void wait() {}

  std::list<std::vector<char> > memory_;
#endif
};

}  // namespace
