// Records a program's steps for a call's sizes and strides, and keeps them for the calls that follow.
#pragma once

#include <list>
#include <mutex>

#include "bits.hpp"
#include "reductions.hpp"

namespace {
namespace onednn {

// The call, as the program reads and writes it.
class Ports {
 public:
  Ports(Steps& steps, const Port* all, int64_t rows, int64_t batches)
      : steps_(steps), all_(all), rows_(rows), batches_(batches) {}

  Value load(int index) {
    if (all_[index].kind != Port::scalar) return {steps_, view(index)};
    const View number = steps_.allocate(Type::fp32, {1, 1, 1});
    steps_.add_number(number, index);
    return {steps_, number};
  }

  template <size_t Count>
  Value row(const float (&numbers)[Count]) {
    std::array<float, Count> table;
    std::copy(numbers, numbers + Count, table.begin());
    return gathered({steps_, Value(0.0f).view(steps_)}, Count, [=](auto, int64_t col) { return table[col]; });
  }

  void store(int index, const Value& value) { results_.emplace_back(view(index), value.view(steps_)); }

  // Outputs are written last, since one may lie on an operand.
  void finish() {
    for (const auto& [to, from] : results_) steps_.add_loop(to, Value::Same(), from);
    steps_.finish();
  }

  // The value with all of the call's rows, even where one row was broadcast to them.
  Value all_rows(const Value& x) { return expanded(steps_, x, {x.dims().batches, rows_, x.dims().cols}); }

  // The value with the rows of all of the call's batches, as one matrix.
  Value in_one_batch(const Value& x) {
    const Dims dims = {batches_, rows_, x.dims().cols};
    const View packed = looped(steps_, Type::fp32, dims, Value::Same(), x).view(steps_);
    return {steps_, {-1, packed.buffer, Type::fp32, {1, batches_ * rows_, dims.cols}, {dims.count(), dims.cols, 1}}};
  }

 private:
  View view(int index) const {
    const Port& port = all_[index];
    const Dims dims = {port.batch_stride ? batches_ : 1, port.row_stride || port.has_own_rows() ? port.rows : 1,
                       port.cols};
    // oneDNN wants the strides of packed axes even where their size is 1.
    const int64_t across = dims.cols > 1 ? port.col_stride : 1,
                  down = dims.rows > 1 ? port.row_stride : dims.cols * across;
    const int64_t matrix = std::max(down * dims.rows, across * dims.cols);
    return {index, -1, port.type, dims, {dims.batches > 1 ? port.batch_stride : matrix, down, across}};
  }

  Steps& steps_;
  const Port* const all_;
  const int64_t rows_, batches_;
  std::vector<std::pair<View, View>> results_;
};

// The steps for a call that is not empty. The steps of the last few sizes and strides are kept.
template <size_t N>
std::shared_ptr<const Steps> steps_for(const Call<N>& call, const Queue& queue, void (*program)(Ports&)) {
  constexpr size_t most = 64;
  struct Known {
    Queue::Identity device;
    std::vector<int64_t> geometry;
    std::shared_ptr<const Steps> steps;
  };
  static std::mutex mutex;
  static auto& known = *new std::list<Known>;  // never destroyed: the device's runtime may go first

  call.check_launches();
  const auto ports = call.ports_at(0);
  std::vector<int64_t> geometry = {call.batches()};
  for (const Port& each : ports) {
    geometry.insert(geometry.end(), {each.rows, each.cols, each.batch_stride, each.row_stride, each.col_stride});
  }

  const std::lock_guard<std::mutex> lock(mutex);
  std::optional<dnnl::engine> engine;
  for (auto each = known.begin(); each != known.end(); ++each) {
    if (each->device != queue.identity()) continue;
    if (each->geometry == geometry) return known.splice(known.begin(), known, each), each->steps;  // now the newest
    engine = each->steps->engine();
  }
  const auto steps = std::make_shared<Steps>(engine ? *engine : queue.new_engine());
  Ports recorder(*steps, ports.data(), call.rows(), call.batches());
  program(recorder);
  recorder.finish();
  known.push_front({queue.identity(), geometry, steps});
  if (known.size() > most) known.pop_back();
  return steps;
}

}  // namespace onednn

// A call that is not empty, with its steps.
template <size_t N>
struct Launch {
  const Call<N>& call;
  std::shared_ptr<const Steps> steps;

  Launch(const Call<N>& given, void* queue, void (*program)(onednn::Ports&))
      : call(given), steps(onednn::steps_for(call, Queue(queue), program)) {}

  size_t workspace_bytes() const { return steps->workspace_bytes(); }

  void run(void* given, void* workspace) const {
    Queue queue(given);
    queue.begin(steps->engine());
    call.for_each_launch([&](const auto& ports) { steps->run(queue, ports.data(), workspace); });
  }
};

template <size_t N>
void zero_reductions(const Call<N>& call, void* given) {
  Queue queue(given);
  call.for_each_reduction_of_nothing([&](Type type, char* first, int64_t count, int64_t stride) {
    Steps::loop(queue, {1, 1, count}, [] { return 0.0f; }, Elements{type, first, {0, 0, stride}});
  });
}

}  // namespace
