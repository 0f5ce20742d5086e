// The reference for block scales. A block is 128 columns of one row, or of 128 rows. Those at an edge are partial.
#pragma once

#include <functional>

#include "estimate.hpp"

namespace {
namespace reference {

constexpr int64_t block_cols = 128;

// Each element's scale, for values of x's shape.
inline Value spread(const Value& scales, int64_t block_rows, const Value& x) {
  Value result(x.rows, x.cols);
  for (int64_t i = 0; i < x.rows * x.cols; ++i) {
    result.elements[i] = scales.at(i / x.cols / block_rows, i % x.cols / block_cols);
  }
  return result;
}

// What a matmul's codes stand for. The product is never formed, so it has no error of its own.
inline Value scaled(const Value& codes, const Value& scales, int64_t block_rows) {
  return apply(Accuracy{0, 0}, std::multiplies<>(), codes, spread(scales, block_rows, codes));
}

inline Value dequantized(const Value& codes, const Value& scales, int64_t block_rows) {
  return apply(arithmetic, std::multiplies<>(), codes, spread(scales, block_rows, codes));
}

inline Value divided(const Value& x, const Value& scales, int64_t block_rows) {
  return apply(arithmetic, std::divides<>(), x, spread(scales, block_rows, x));
}

// How a block's scale follows from its absmax.
struct ScaleRule {
  int largest;  // the code that the absmax gets
  bool power_of_two;

  // The scale of each block of a row, if every element is larger in size by `sign` times its slack.
  Value scales(const Value& x, int sign) const {
    Value result(x.rows, (x.cols + block_cols - 1) / block_cols);
    for (int64_t i = 0; i < x.rows * x.cols; ++i) {
      double& most = result.at(i / x.cols, i % x.cols / block_cols).value;
      most = larger(most, std::fabs(x.elements[i].value) + sign * x.elements[i].slack);
    }
    for (Estimate& each : result.elements) {
      each.value = larger(each.value, 1e-12f) / largest;
      if (power_of_two) each.value = std::exp2(std::ceil(std::log2(each.value)));
    }
    return result;
  }
};

inline Value block_scales(const Value& x, ScaleRule rule) {
  const Value low = rule.scales(x, -1), high = rule.scales(x, 1);
  Value scales = rule.scales(x, 0);
  for (size_t i = 0; i < scales.elements.size(); ++i) {
    auto& [value, slack] = scales.elements[i];
    slack = std::max(high.elements[i].value - value, value - low.elements[i].value) + arithmetic.relative * value;
  }
  return scales;
}

// The codes before their output rounds them.
inline Value block_codes(Value x, ScaleRule rule) {
  const auto scales = [&](int sign) { return spread(rule.scales(x, sign), 1, x).elements; };
  const auto low = scales(-1), exact = scales(0), high = scales(1);
  for (size_t i = 0; i < x.elements.size(); ++i) {
    const auto [value, slack] = x.elements[i];
    const double size = std::fabs(value), code = size / exact[i].value;
    const double moved = std::max((size + slack) / low[i].value - code, code - (size - slack) / high[i].value);
    x.elements[i] = {std::copysign(code, value), moved + arithmetic.relative * code};
  }
  return x;
}

}  // namespace reference
}  // namespace
