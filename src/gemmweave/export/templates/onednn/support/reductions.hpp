// Sums, maxima and norms.
#pragma once

#include "value.hpp"

namespace {
namespace onednn {

// Sums are products with ones, which oneDNN does faster than its reductions, and in shorter runs.
inline Value row_sums(const Value& x) { return matmul(x, expanded(*x.steps(), 1.0f, {1, 1, x.dims().cols})); }

inline Value column_sums(const Value& x) {
  Steps& steps = *x.steps();
  return matmul(expanded(steps, 1.0f, {1, 1, x.dims().rows}), {steps, x.wide(steps).transposed()});
}

inline Value outer_sum(const Value& left, const Value& right) {
  Steps& steps = *left.steps();
  return matmul({steps, left.wide(steps).transposed()}, {steps, right.wide(steps).transposed()});
}

inline Value weight_sums(const Value& w) { return matmul(expanded(*w.steps(), 1.0f, {1, 1, w.dims().cols}), w); }

inline Value largest(const Value& x) {
  Steps& steps = *x.steps();
  if (x.dims().count() <= 1) return x.dims().count() ? x : expanded(steps, 0.0f, {1, 1, 1});
  const View source = x.wide(steps);
  const auto describe = [=, engine = steps.engine()](const auto& result, const auto& attributes) {
    return dnnl::reduction::primitive_desc(engine, algorithm::reduction_max, source.layout(), result, 0, 0, attributes);
  };
  return {steps, {1, 1, 1}, {describe, {{DNNL_ARG_SRC, source}}}};
}

// oneDNN's maximum drops NaN, so that is looked for on its own.
inline Value absmax(const Value& x) {
  if (x.dims().count() == 0) return looped(*x.steps(), Type::fp32, {1, 1, 1}, [] { return 0.0f; });
  const Value size = kept(largest(map([](float each) { return std::fabs(each); }, x)));
  const Value any_nan = largest(map([](float each) { return float(each != each); }, x));
  return map([](float most, float nan) { return nan != 0 ? not_a_number : most; }, size, any_nan);
}

// The largest of each row, or its NaN.
inline Value amax(const Value& x) {
  return gathered(x, 1, [count = x.dims().cols](auto read, int64_t) {
    float most = -infinity;
    for (int64_t col = 0; col < count; ++col) most = larger(most, read(col));
    return most;
  });
}

// The mean of term(read(col)) over `count` columns. oneDNN adds a row up in one run, which loses the small terms after
// a large one. This adds runs of eight, and carries each run's rounding error into the next (Kahan's sum).
template <class Read, class Term>
float mean_of(Read read, int64_t count, Term term) {
  float total = 0, lost = 0;
  for (int64_t first = 0; first < count; first += 8) {
    float run = lost;
    for (int64_t col = first; col < first + 8 && col < count; ++col) run += term(read(col));
    const float before = total;
    total += run;
    lost = std::isfinite(total) ? run - (total - before) : 0;
  }
  return total / float(count);
}

inline Value rms_norm(const Value& x, const Value& eps) {
  const auto mean_square = [count = x.dims().cols](auto read, int64_t) {
    return mean_of(read, count, [](float each) { return each * each; });
  };
  const auto scale = [](float square, float floor) { return 1 / std::sqrt(square + floor); };
  return binary(x, map(scale, gathered(x, 1, mean_square), eps), algorithm::binary_mul);
}

// A plain sum misses the mean by a few of its last bits, and the norm magnifies that where the row's spread is small.
// So the sums are of differences from an estimate: first from one element, which is exact for a constant row, and
// then from the mean that this gave, since that element may be an outlier.
inline Value layer_norm(const Value& x, const Value& eps) {
  const auto row_mean = [count = x.dims().cols](auto read, int64_t) {
    float mean = count ? read(0) : 0;
    for (int pass = 0; pass < 2; ++pass) mean += mean_of(read, count, [=](float each) { return each - mean; });
    return mean;
  };
  return rms_norm(binary(x, gathered(x, 1, row_mean), algorithm::binary_sub), eps);
}

}  // namespace onednn
}  // namespace
