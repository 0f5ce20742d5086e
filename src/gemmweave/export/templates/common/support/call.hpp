// Fits arrays of any rank and strides to what the program sees: batches of matrices that share one M.
#pragma once

#include "arrays.hpp"

namespace {

// Strides count elements, and are 0 along an axis that broadcasts.
struct Port {
  // A total is a sum over the rows of all batches, such as the gradient of a weight or a bias. A route is a part of
  // the ids' sort. A table's rows are gathered, and their number is its batch stride. The batches of by_group are
  // groups.
  enum Kind {
    operand,
    weight,
    output,
    row_sums,
    column_sums,
    weight_sums,
    absmax,
    total,
    scalar,
    route,
    table,
    by_group
  };

  Kind kind;
  Type type;
  char* data;
  Extents leading;  // a stride for each of the call's leading axes
  int64_t rows, row_stride, cols, col_stride, batch_stride;
  float number;

  // Every other array gets the call's rows, in `ports_at`.
  bool has_own_rows() const {
    return kind == weight || kind == total || kind == scalar || kind == route || has_own_batches();
  }
  bool has_own_batches() const { return kind == table || kind == by_group; }

  static Port of(Kind kind, Type type, const void* data, int64_t offset, Extents leading, int64_t cols,
                 int64_t col_stride, int64_t rows = 0, int64_t row_stride = 0, int64_t batch_stride = 0) {
    char* const first = data ? static_cast<char*>(const_cast<void*>(data)) + offset * size_of(type) : nullptr;
    return {kind, type, first, leading, rows, row_stride, cols, col_stride, batch_stride, 0};
  }

  static Port of(float number) { return {scalar, Type::fp32, nullptr, {}, 1, 0, 1, 0, 0, number}; }
};

template <size_t N>
struct Call {
  Extents sizes;  // of the leading axes, from the rows outwards
  int axes;
  std::array<Port, N> ports;
  bool keeps_rows;    // a row's place in its own matrix matters, so batches never join the rows
  int64_t depth = 0;  // the first layer's K, where that is a run-time size

  int64_t rows() const { return sizes[0]; }
  int64_t batches() const { return axes > 1 ? sizes[1] : 1; }
  bool empty() const { return std::count(sizes.begin(), sizes.begin() + axes, 0) > 0; }

  // Joins neighbouring axes wherever one stride walks both, in every port. A packed x of [4, 100, K] with one weight
  // becomes 400 rows. With a weight for each of the 4, it stays 4 batches of 100 rows. Axes that are left beyond those
  // two cost a launch for each index.
  Call folded() const {
    Call result = *this;
    result.axes = 1;
    for (int axis = 1; axis < axes; ++axis) {
      if (sizes[axis] == 1) continue;
      int inner = result.axes - 1;
      const int64_t count = result.sizes[inner];
      // A single row's strides say nothing. But what is held for a whole batch cannot go by row.
      bool joins = inner > 0 || !keeps_rows;
      for (size_t i = 0; i < N; ++i) {
        const int64_t step = result.ports[i].leading[inner], stride = ports[i].leading[axis];
        joins &= count == 1 ? step || !stride : stride == step * count;
      }
      if (!joins) result.sizes[inner = result.axes++] = 1;
      for (size_t i = 0; i < N && result.sizes[inner] == 1; ++i)
        result.ports[i].leading[inner] = ports[i].leading[axis];
      result.sizes[inner] *= sizes[axis];
    }
    return result;
  }

  // Calls `launch(ports)` for each index of the axes beyond the rows and the batches.
  template <class Launch>
  void for_each_launch(Launch launch) const {
    int64_t count = 1;
    for (int axis = 2; axis < axes; ++axis) count *= sizes[axis];
    for (int64_t index = 0; index < count; ++index) launch(ports_at(index));
  }

  // The ports of one launch, with their addresses moved and their rows and strides filled in.
  std::array<Port, N> ports_at(int64_t index) const {
    std::array<Port, N> moved = ports;
    for (Port& port : moved) {
      if (!port.has_own_rows()) port.rows = rows(), port.row_stride = port.leading[0];
      if (!port.has_own_batches()) port.batch_stride = batches() > 1 ? port.leading[1] : 0;
      for (int64_t axis = 2, rest = index; axis < axes && rest > 0; rest /= sizes[axis++]) {
        if (port.data) port.data += rest % sizes[axis] * port.leading[axis] * size_of(port.type);
      }
    }
    return moved;
  }

  // One result cannot gather from several launches.
  void check_launches() const {
    if (axes > 2 && !empty() && (has(Port::absmax) || has(Port::total))) {
      fail(Status::invalid_argument, "%s needs leading axes that two strides can walk; pack the arrays",
           has(Port::absmax) ? "absmax" : "a sum over all rows");
    }
  }

  // For an empty call: `zero(type, first, count, stride)` on each line of the reductions that still have elements.
  template <class Zero>
  void for_each_reduction_of_nothing(Zero zero) const {
    for (size_t i = 0; i < N; ++i) {
      const Port& port = ports[i];
      if (port.kind == Port::absmax) zero(port.type, port.data, 1, 0);
      for (int64_t row = 0; (port.kind == Port::total || port.kind == Port::route) && port.cols && row < port.rows;
           ++row) {
        zero(port.type, port.data + size_of(port.type) * row * port.row_stride, port.cols, port.col_stride);
      }
      if (port.kind == Port::weight_sums && port.data) fail(Status::invalid_argument, "summing a weight needs rows");
      if (port.kind != Port::column_sums || !port.data || !port.cols) continue;
      for_each_launch([&](const auto& at) {
        for (int64_t b = 0; b < batches(); ++b)
          zero(port.type, at[i].data + size_of(port.type) * b * at[i].batch_stride, port.cols, port.col_stride);
      });
    }
  }

  bool has(Port::Kind kind) const {
    return std::any_of(ports.begin(), ports.end(), [&](const Port& port) { return port.kind == kind; });
  }
};

}  // namespace
