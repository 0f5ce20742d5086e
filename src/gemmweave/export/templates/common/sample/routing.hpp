// The reference for experts: a route, gathered rows, and groups. Arrays are given by their places among the ports.
#pragma once

#include "estimate.hpp"

namespace {
namespace reference {

enum class Part { tokens, slots, places, ends, counts };

// One part of the stable sort of the ids. A choice of no expert comes last, and has -1 for each index.
inline Value route(const Value& ids, int experts, Part part) {
  const bool by_expert = part == Part::ends || part == Part::counts;
  Value result = by_expert ? Value(1, experts) : part == Part::places ? ids : Value(ids.rows * ids.cols, 1);
  for (Estimate& each : result.elements) each.value = -1;
  for (int64_t expert = 0, row = 0; expert < experts; ++expert) {
    const int64_t first = row;
    for (int64_t choice = 0; choice < ids.rows * ids.cols; ++choice) {
      if (ids.elements[choice].value != expert) continue;
      if (part == Part::tokens) result.elements[row].value = choice / ids.cols;
      if (part == Part::slots) result.elements[row].value = choice % ids.cols;
      if (part == Part::places) result.elements[choice].value = row;
      ++row;
    }
    if (by_expert) result.elements[expert].value = part == Part::ends ? row : row - first;
  }
  return result;
}

inline Value gathered(const Ports& ports, int table, int index) {
  const Value sources = ports.load(index);
  Value rows(sources.rows, ports.all[table].cols);
  rows.all_rows = rows.rows;
  const Ports only_batch = {ports.all, 0, false};
  for (int64_t i = 0; i < rows.rows * rows.cols; ++i) {
    const auto source = int64_t(sources.elements[i / rows.cols].value);
    if (source >= 0) rows.elements[i].value = only_batch.element(ports.all[table], source, i % rows.cols);
  }
  return rows;
}

// The rows that fill(group, first, count) gives for each group's own, and zeros past the last end. `group` loads that
// group's matrices.
template <class Fill>
Value by_groups(const Ports& ports, int ends, int groups, int64_t cols, Fill fill) {
  Value rows(ports.all[ends].rows, cols);
  rows.all_rows = rows.rows;
  for (int64_t group = 0, first = 0; group < groups; ++group) {
    const auto end = int64_t(ports.element(ports.all[ends], 0, group));
    if (end == first) continue;
    const Value own = fill(Ports{ports.all, group, false}, first, end - first);
    for (int64_t i = 0; i < (end - first) * cols; ++i) rows.elements[first * cols + i] = own.at(i / cols, i % cols);
    first = end;
  }
  return rows;
}

inline Value of_group(const Ports& ports, int table, int ends, int groups) {
  const auto row = [=](const Ports& group, int64_t, int64_t) { return group.load(table); };
  return by_groups(ports, ends, groups, ports.all[table].cols, row);
}

// Each group's rows of x, times the transpose of weight(group), which has `cols` rows.
template <class Weight>
Value matmul(const Ports& ports, int ends, int groups, int64_t cols, const Value& x, Weight weight,
             Accumulation accumulation = Accumulation::fp32) {
  const auto product = [&](const Ports& group, int64_t first, int64_t count) {
    Value own(count, x.cols);
    for (int64_t i = 0; i < count * x.cols; ++i) own.elements[i] = x.at(first + i / x.cols, i % x.cols);
    return matmul(own, weight(group), accumulation);
  };
  return by_groups(ports, ends, groups, cols, product);
}

}  // namespace reference
}  // namespace
