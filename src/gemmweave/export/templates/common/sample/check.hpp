// The sample's data, and the verdict on its results.
#pragma once

#include <map>

#include "estimate.hpp"

namespace {

constexpr int poison = 0xFF;  // NaN in every type

struct Filling {
  int row_axis;  // the array's axis that is M, or -1
  double scale;
  int experts = 0;   // if it holds ids, which then also choose none now and then
  int64_t rows = 0;  // if it holds the ends of groups, which then leave a few rows over
};

inline size_t bytes_of(const Array& array) { return array.empty() ? 0 : array.span().second - array.span().first; }

// Close to normal: the sum of four uniform numbers, from a hash of `key`.
inline double random_number(uint64_t key) {
  for (int round = 0; round < 3; ++round) key = (key ^ key >> 31) * 0x9E3779B97F4A7C15u + 1;
  double sum = 0;
  for (int part = 0; part < 4; ++part) sum += double(key >> 16 * part & 0xFFFF) / 65535 - 0.5;
  return sum * std::sqrt(3.0);
}

// Random values in the array's own layout, whose rows repeat. Padding and outputs are poison.
inline std::vector<char> filled(const Array& array, Filling filling, uint64_t seed) {
  std::vector<char> memory(bytes_of(array), char(poison));
  for (Extents index = {}; !array.is_output && !array.empty();) {
    uint64_t key = seed;
    int64_t place = 0;
    for (int axis = 0; axis < array.rank; ++axis) {
      key = key * 0x100000001B3u + (axis == filling.row_axis ? index[axis] % reference::period : index[axis]);
      place += index[axis] * array.strides[axis];
    }
    double value = random_number(key) * (array.type == Type::uint8 ? 999 : filling.scale);
    if (filling.experts) value = int(std::fabs(value) * 9999) % (filling.experts + 1);
    if (filling.rows) value = filling.rows * (index[0] + 0.8 + std::tanh(value) / 5) / array.shape[0];
    store(array.type, memory.data(), place, float(value));
    int axis = array.rank - 1;
    while (axis >= 0 && ++index[axis] == array.shape[axis]) index[axis--] = 0;
    if (axis < 0) break;
  }
  return memory;
}

struct Verdict {
  int64_t elements = 0, mismatches = 0;

  void operator+=(const Verdict& other) { elements += other.elements, mismatches += other.mismatches; }

  // Rounding keeps order, so a right result lies between the rounded ends of the interval. NaN never does.
  void judge(const reference::Ports& ports, const Port& port, const reference::Value& expected) {
    const int64_t rows = port.row_stride ? port.rows : std::min<int64_t>(port.rows, 1);
    for (int64_t first = 0; first < std::min(rows, expected.rows); ++first) {
      std::vector<std::pair<double, double>> ends;
      for (int64_t col = 0; col < port.cols; ++col) {
        const auto [value, slack] = expected.at(first, col);
        ends.emplace_back(reference::nearest(value - slack, port.type), reference::nearest(value + slack, port.type));
      }
      for (int64_t row = first; row < rows; row += expected.rows) {
        for (int64_t col = 0; col < port.cols; ++col, ++elements) {
          const double got = ports.element(port, row, col);
          const auto [bits, loose] = expected.at(first, col);
          mismatches += port.type == Type::uint8 ? ((int(got) ^ int(bits)) & ~int(loose)) != 0
                                                 : !(ends[col].first <= got && got <= ends[col].second);
        }
      }
    }
  }
};

// Runs the program, and measures how far roundings move its results through two or more matmuls. A slack adds their
// errors as if they were independent, but where a weight is followed by its own transpose they all pull the same way.
template <class Program>
void probed(Program program, reference::Ports& ports) {
  std::vector<reference::Ports> moved;
  for (int probe = 0; probe < reference::probes; ++probe) {
    program(moved.emplace_back(reference::Ports{ports.all, ports.batch, ports.repeats, probe}));
  }
  program(ports);
  for (size_t output = 0; output < ports.stored.size(); ++output) {
    auto& [index, result] = ports.stored[output];
    if (ports.all[index].type == Type::uint8) continue;  // its slack is a mask
    for (size_t i = 0; i < result.elements.size(); ++i) {
      double squares = 0;
      for (const reference::Ports& each : moved) {
        const double by = each.stored[output].second.elements[i].value - result.elements[i].value;
        if (std::isfinite(by)) squares += by * by;
      }
      result.elements[i].slack = larger(result.elements[i].slack, 1.5 * std::sqrt(squares / reference::probes));
    }
  }
}

template <size_t N, class Program>
Verdict compared(const Call<N>& call, bool repeats, Program program) {
  Verdict verdict;
  std::map<int, reference::Value> gathered;  // from all batches
  call.for_each_launch([&](const auto& all) {
    for (int64_t batch = 0; batch < call.batches(); ++batch) {
      reference::Ports ports = {all.data(), batch, repeats};
      program(ports);
      for (auto& [index, value] : ports.stored) {
        if (all[index].kind != Port::absmax && all[index].kind != Port::total) {
          verdict.judge(ports, all[index], value);
          continue;
        }
        const auto [known, is_new] = gathered.try_emplace(index, value);
        if (is_new) continue;
        if (all[index].kind == Port::total) {
          for (size_t i = 0; i < value.elements.size(); ++i) add_term(known->second.elements[i], value.elements[i]);
        } else {
          value.cols = 2, value.elements.push_back(known->second.at(0, 0));
          known->second = absmax(value);
        }
      }
    }
  });
  const auto first = call.ports_at(0);
  for (const auto& [index, value] : gathered) verdict.judge({first.data(), 0, repeats}, first[index], value);
  return verdict;
}

// Judges every element of the outputs of a call on host memory. Probes are slow, and no slack is smaller for them.
template <size_t N, class Program>
Verdict verdict_on(const Call<N>& call, bool repeats, Program program) {
  const Verdict quick = compared(call, repeats, program);
  return quick.mismatches ? compared(call, repeats, [&](reference::Ports& ports) { probed(program, ports); }) : quick;
}

}  // namespace
