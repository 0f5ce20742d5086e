// Matrices in double precision, each element with a slack: how far a right result can be from it.
//
// One fixed tolerance is too tight where terms cancel, and too loose everywhere else. So the slack goes through
// the same operations as the value, and grows by what fp32 arithmetic and each rounding may add.
#pragma once

#include <thread>
#include <vector>

#include "../support/call.hpp"

namespace {
namespace reference {

// The rows of the sample's data repeat with this period, so only the first need a reference.
constexpr int64_t period = 67;

struct Estimate {
  double value = 0, slack = 0;
};

// A function's own error: relative to its result, and absolute.
struct Accuracy {
  double relative, absolute;
};
constexpr Accuracy arithmetic = {0x1p-22, 0};
constexpr Accuracy activation = {0x1p-15, 0x1p-24};
constexpr Accuracy periodic = {0, 0x1p-18};

struct Value {
  int64_t rows, cols;  // 1 broadcasts
  std::vector<Estimate> elements;
  int64_t all_rows = 1;  // how many of the call's rows these stand for

  Value(int64_t height, int64_t width) : rows(height), cols(width), elements(height * width) {}
  Value(float number) : rows(1), cols(1), elements{{number, 0}} {}

  Estimate& at(int64_t row, int64_t col) { return elements[row * cols + col]; }
  const Estimate& at(int64_t row, int64_t col) const { return elements[row % rows * cols + (cols == 1 ? 0 : col)]; }
};

constexpr Format tf32_format = {4, 10, 127, 0x1.FFCp127f};

inline double spacing(double value, Format format) {
  return std::ldexp(std::max(std::fabs(value), std::ldexp(1.0, 1 - format.bias)), -format.fraction_bits);
}

inline double nearest(double value, Format format) {
  if (format.bytes == 1) value = smaller(larger(value, -format.largest), format.largest);
  if (value == 0 || !std::isfinite(value)) return value;
  const double unit = std::ldexp(1.0, std::max(std::ilogb(value), 1 - format.bias) - format.fraction_bits);
  const double result = std::nearbyint(value / unit) * unit;
  return std::fabs(result) > format.largest ? result * infinity : result;
}

inline double nearest(double value, Type type) { return nearest(value, format_of(type)); }

// An elementwise function. Each operand adds to the slack the most that the result changes when that operand alone
// moves to either end of its own slack.
template <class Function, class... Values>
Value apply(Accuracy own, Function function, const Values&... operands) {
  const auto broadcast = [](auto... sizes) { return ((sizes == 0) || ...) ? 0 : std::max({sizes...}); };
  Value result(broadcast(operands.rows...), broadcast(operands.cols...));
  result.all_rows = std::max({operands.all_rows...});
  for (int64_t row = 0; row < result.rows; ++row) {
    for (int64_t col = 0; col < result.cols; ++col) {
      const std::array slacks = {operands.at(row, col).slack...};
      const std::array values = {operands.at(row, col).value...};
      const double value = std::apply(function, values);
      double slack = own.relative * std::fabs(value) + own.absolute;
      for (size_t moved = 0; moved < values.size(); ++moved) {
        const auto change = [&](double by) {
          auto others = values;
          others[moved] += by;
          return std::fabs(std::apply(function, others) - value);
        };
        if (slacks[moved] > 0) slack += std::fmax(std::fmax(change(-slacks[moved]), change(slacks[moved])), 0);
      }
      result.at(row, col) = {value, slack};
    }
  }
  return result;
}

inline Value rounded(Value x, Type type) {
  for (Estimate& each : x.elements) {
    each.value = nearest(each.value, type);
    if (each.slack > 0) each.slack += spacing(each.value, format_of(type));
  }
  return x;
}

inline Value as_tf32(Value x) {
  for (Estimate& each : x.elements) {
    each.value = nearest(each.value, tf32_format);
    if (each.slack > 0) each.slack += spacing(each.value, tf32_format);
  }
  return x;
}

// How the tensor cores accumulate. tf32 is for fp32 operands, split or rounded. FP8 products are promoted to fp32 every
// 128 terms, or with fast_fp8 never.
enum class Accumulation { fp32, tf32, fp8, fast_fp8 };

// Tensor cores truncate their accumulator once in each step of K.
inline double truncation(double sum, int64_t depth, Accumulation accumulation) {
  return 0x1p-23 * depth / (accumulation == Accumulation::tf32 ? 8 : 16) * std::fabs(sum);
}

inline Estimate dot(const Estimate* x, const Estimate* w, int64_t depth, Accumulation accumulation) {
  double value = 0, magnitudes = 0, squares = 0, errors = 0;
  for (int64_t k = 0; k < depth; ++k) {
    const double term = x[k].value * w[k].value, error = x[k].slack * w[k].value;
    value += term, magnitudes += std::fabs(term), squares += term * term, errors += error * error;
  }
  double slack = truncation(value, depth, accumulation) + 8 * 0x1p-23 * magnitudes + std::sqrt(errors);
  if (accumulation == Accumulation::fp8 || accumulation == Accumulation::fast_fp8) {
    // FP8 tensor cores also cut each term to 14 bits of the largest.
    const double blocks = accumulation == Accumulation::fast_fp8 ? std::max(depth / 128.0, 1.0) : 1;
    slack += 0x1p-9 * (std::sqrt(blocks * squares) + blocks * std::fabs(value));
  }
  return {value, slack};
}

// x times the transpose of w.
inline Value matmul(const Value& x, const Value& w, Accumulation accumulation = Accumulation::fp32) {
  Value result(x.rows, w.rows);
  result.all_rows = x.all_rows;
  const int64_t count = x.rows * w.rows * w.cols > 1 << 24 ? std::max(std::thread::hardware_concurrency(), 1u) : 1;
  const auto share = [&](int64_t first) {
    for (int64_t col = first; col < w.rows; col += count) {
      for (int64_t row = 0; row < x.rows; ++row) {
        result.at(row, col) =
            dot(x.elements.data() + row * x.cols, w.elements.data() + col * w.cols, w.cols, accumulation);
      }
    }
  };
  std::vector<std::thread> helpers;
  for (int64_t first = 1; first < count; ++first) helpers.emplace_back(share, first);
  share(0);
  for (std::thread& each : helpers) each.join();
  return result;
}

inline Value norm(Value x, const Value& eps, bool centered) {
  for (int64_t row = 0; row < x.rows; ++row) {
    double mean = 0, spread = 0, errors = 0;
    for (int64_t col = 0; col < x.cols && centered; ++col) mean += x.at(row, col).value;
    mean /= x.cols;
    for (int64_t col = 0; col < x.cols; ++col) spread += std::pow(x.at(row, col).value - mean, 2) / x.cols;
    // The mean is rounded to fp32, which leaves it no further off than the row's nearest element is.
    const double rounding = std::min(0x1p-24 * std::fabs(mean), std::sqrt(spread));
    const auto moved = [&](const Estimate& each) {
      return each.slack + 4 * arithmetic.relative * std::fabs(each.value - mean) + rounding;
    };
    for (int64_t col = 0; col < x.cols; ++col) errors += std::pow(moved(x.at(row, col)), 2) / x.cols;
    const double scale = 1 / std::sqrt(spread + eps.at(0, 0).value);
    for (int64_t col = 0; col < x.cols; ++col) {
      Estimate& each = x.at(row, col);
      const double value = (each.value - mean) * scale;
      each = {value, (moved(each) + std::sqrt(errors) * (1 + std::fabs(value))) * scale};
    }
  }
  return x;
}

inline Value layer_norm(const Value& x, const Value& eps) { return norm(x, eps, true); }
inline Value rms_norm(const Value& x, const Value& eps) { return norm(x, eps, false); }

// The largest of each row.
inline Value amax(const Value& x) {
  Value result(x.rows, 1);
  result.all_rows = x.all_rows;
  for (int64_t row = 0; row < x.rows; ++row) {
    Estimate& most = result.at(row, 0) = {-infinity, 0};
    for (int64_t col = 0; col < x.cols; ++col) {
      most = {larger(most.value, x.at(row, col).value), larger(most.slack, x.at(row, col).slack)};
    }
  }
  return result;
}

inline void add_term(Estimate& sum, const Estimate& term, double times = 1) {
  sum.value += times * term.value;
  sum.slack += times * (term.slack + 4 * arithmetic.relative * std::fabs(term.value));
}

inline Value row_sums(const Value& x) {
  Value sums(x.rows, 1);
  for (int64_t i = 0; i < x.rows * x.cols; ++i) add_term(sums.at(i / x.cols, 0), x.elements[i]);
  return sums;
}

inline Value column_sums(const Value& x) {
  Value sums(1, x.cols);
  for (int64_t i = 0; i < x.rows * x.cols; ++i) {
    add_term(sums.at(0, i % x.cols), x.elements[i], (x.all_rows - i / x.cols + x.rows - 1) / x.rows);
  }
  return sums;
}

inline Value outer_sum(const Value& left, const Value& right, Accumulation accumulation = Accumulation::fp32) {
  Value sums(left.cols, right.cols);
  const int64_t rows = std::max(left.rows, right.rows), all_rows = std::max(left.all_rows, right.all_rows);
  for (int64_t i = 0; i < left.cols * right.cols; ++i) {
    for (int64_t row = 0; row < rows; ++row) {
      const Estimate &a = left.at(row, i / right.cols), &b = right.at(row, i % right.cols);
      const double slack = a.slack * std::fabs(b.value) + b.slack * std::fabs(a.value);
      add_term(sums.elements[i], {a.value * b.value, slack}, (all_rows - row + rows - 1) / rows);
    }
    sums.elements[i].slack += truncation(sums.elements[i].value, all_rows, accumulation);
  }
  return sums;
}

inline Value weight_sums(const Value& w) {
  Value sums = row_sums(w);
  std::swap(sums.rows, sums.cols);
  return sums;
}

inline Value unpackbits(const Value& bytes, int64_t count) {
  Value bits(bytes.rows, count);
  bits.all_rows = bytes.all_rows;
  for (int64_t i = 0; i < bits.rows * count; ++i) {
    bits.elements[i].value = int(bytes.at(i / count, i % count / 8).value) >> i % count % 8 & 1;
  }
  return bits;
}

// A byte's slack is a mask of the bits that may fall either way.
inline Value packbits(const Value& x) {
  Value bytes(x.rows, (x.cols + 7) / 8);
  for (int64_t i = 0; i < x.rows * x.cols; ++i) {
    const auto [value, slack] = x.elements[i];
    Estimate& byte = bytes.at(i / x.cols, i % x.cols / 8);
    byte.value += (value != 0) << i % x.cols % 8;
    byte.slack += (slack > 0 && slack >= std::fabs(value)) << i % x.cols % 8;
  }
  return bytes;
}

inline Value absmax(const Value& x) {
  Value result(0.0f);
  for (const Estimate& each : x.elements) {
    Estimate size, &most = result.at(0, 0);
    add_term(size, each);
    most = {larger(most.value, std::fabs(size.value)), larger(most.slack, size.slack)};
  }
  return result;
}

constexpr int probes = 32;

// One batch of the call, as the program reads and writes it.
struct Ports {
  const Port* all;
  int64_t batch;
  bool repeats;
  int probe = -1;  // see `probed` in check.hpp
  std::vector<std::pair<int, Value>> stored = {};

  Value load(int index) const {
    const Port& port = all[index];
    if (port.kind == Port::scalar) return port.number;
    const bool own_rows = port.kind == Port::weight;
    Value value(own_rows || !repeats ? port.rows : std::min(port.rows, period), port.cols);
    value.all_rows = port.rows;
    for (int64_t row = 0; row < value.rows; ++row) {
      for (int64_t col = 0; col < value.cols; ++col) value.at(row, col).value = element(port, row, col);
    }
    return value;
  }

  static Value row(const std::vector<float>& numbers) {
    Value value(1, numbers.size());
    for (size_t col = 0; col < numbers.size(); ++col) value.at(0, col).value = numbers[col];
    return value;
  }

  // In a probe, a rounded value is a step off: up or down, by a hash of its column.
  Value nudged(Value x, Format format) const {
    for (int64_t i = 0; i < x.rows * x.cols && probe >= 0; ++i) {
      const uint64_t key = i % x.cols * probes + probe + 1;
      x.elements[i].value += (key * key * 0x9E3779B97F4A7C15u >> 63 ? -1 : 1) * spacing(x.elements[i].value, format);
    }
    return x;
  }

  void store(int index, Value value) { stored.emplace_back(index, std::move(value)); }

  float element(const Port& port, int64_t row, int64_t col) const {
    return ::load(port.type, port.data, batch * port.batch_stride + row * port.row_stride + col * port.col_stride);
  }
};

}  // namespace reference
}  // namespace
