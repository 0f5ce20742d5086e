// Reductions along a row. Each is a struct of floats, which starts out empty and has:
//
//   add(each)      takes in some elements. each(visit) calls visit(x, column) on every one, and may be called twice
//   merge(other)   takes in the reduction of other elements
//   result()
//
// So one type serves a thread's few columns, a warp's row, and the partial results that a matmul's tiles leave behind.
#pragma once

#include <tile/fragment.cuh>

namespace gw {

struct Sum {
  float total = 0;

  template <class Each>
  GW_DEVICE void add(Each each) {
    float own = 0;  // short runs round less than one long one
    each([&](float x, int) { own += x; });
    total += own;
  }

  GW_DEVICE void merge(Sum other) { total += other.total; }
  GW_DEVICE float result() const { return total; }
};

struct Max {
  float largest = -infinity();

  template <class Each>
  GW_DEVICE void add(Each each) {
    each([&](float x, int) { largest = maximum(largest, x); });
  }

  GW_DEVICE void merge(Max other) { largest = maximum(largest, other.largest); }
  GW_DEVICE float result() const { return largest; }
};

// The sum of exp(x - shift). The shift is the largest element so far, so nothing overflows. It stays finite, so that an
// infinite element never meets an infinite shift.
struct LogSumExp {
  static constexpr float largest_float = 3.40282347e38f;
  float shift = -largest_float, total = 0;

  template <class Each>
  GW_DEVICE void add(Each each) {
    Max own = {shift};
    own.add(each);
    shift_to(minimum(own.largest, largest_float));
    each([&](float x, int) { total += exp(ptx::subtract(x, shift)); });
  }

  GW_DEVICE void merge(LogSumExp other) {
    shift_to(maximum(shift, other.shift));
    total += other.total * exp(other.shift - shift);
  }

  GW_DEVICE float result() const { return shift + log(total); }
  GW_DEVICE float softmax(float x) const { return exp(ptx::subtract(x, shift)) * inverse_total(); }
  GW_DEVICE float log_softmax(float x) const { return ptx::subtract(x, shift) + log(inverse_total()); }

 private:
  GW_DEVICE void shift_to(float higher) {
    total *= exp(shift - higher);
    shift = higher;
  }

  // A row with +inf has no softmax: all of it is NaN, as in PyTorch.
  GW_DEVICE float inverse_total() const { return ptx::reciprocal(total + 0.0f * total); }
};

// The K largest elements and their columns, in falling order. Of equals the first comes first, and NaN is the largest.
// Elements are held as integers in that order, so that comparing two has no special case, and needs no branch.
template <int K>
class Largest {
 public:
  GW_DEVICE Largest() {
#pragma unroll
    for (int k = 0; k < K; ++k) keys_[k] = ptx::bits_float(0x80000000), ids_[k] = 0;  // below the key of -inf
  }

  template <class Each>
  GW_DEVICE void add(Each each) {
    each([&](float x, int column) {
      insert(x == x ? flipped(ptx::float_bits(x + 0.0f)) : 0x7FFFFFFF, float(column), 0);
    });
  }

  // The other's k-th comes after its k earlier ones, so it needs no look at the first k places.
  GW_DEVICE void merge(const Largest& other) {
#pragma unroll
    for (int k = 0; k < K; ++k) insert(ptx::float_bits(other.keys_[k]), other.ids_[k], k);
  }

  GW_DEVICE float result() const { return ids_[0]; }
  GW_DEVICE float id(float place) const { return pick(ids_, place); }
  GW_DEVICE float value(float place) const { return ptx::bits_float(flipped(ptx::float_bits(pick(keys_, place)))); }

 private:
  // From a float's bits to its key, and back. Negative floats fall as their bits rise.
  static GW_DEVICE int flipped(int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

  // The element sinks to its place, and pushes each later one down by one.
  GW_DEVICE void insert(int key, float id, int first) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (k < first) continue;
      const int held = ptx::float_bits(keys_[k]);
      const float held_id = ids_[k];
      const bool wins = (key > held) | ((key == held) & (id < held_id));
      keys_[k] = ptx::bits_float(wins ? key : held), ids_[k] = wins ? id : held_id;
      key = wins ? held : key, id = wins ? held_id : id;
    }
  }

  // Registers cannot be indexed at run time.
  static GW_DEVICE float pick(const float (&all)[K], float place) {
    float picked = all[0];
#pragma unroll
    for (int k = 1; k < K; ++k) picked = place == k ? all[k] : picked;
    return picked;
  }

  float keys_[K], ids_[K];
};

template <class Monoid>
constexpr int words_of = sizeof(Monoid) / sizeof(float);

template <class Monoid>
GW_DEVICE float word(const Monoid& state, int index) {
  return reinterpret_cast<const float*>(&state)[index];
}

// The state whose words are word_at(0), word_at(1), ...
template <class Monoid, class WordAt>
GW_DEVICE Monoid from_words(WordAt word_at) {
  Monoid state;
#pragma unroll
  for (int w = 0; w < words_of<Monoid>; ++w) reinterpret_cast<float*>(&state)[w] = word_at(w);
  return state;
}

// Over each group of Lanes neighbouring lanes.
template <int Lanes, class Monoid>
GW_DEVICE Monoid merge_lanes(Monoid mine) {
#pragma unroll
  for (int mask = 1; mask < Lanes; mask *= 2) {
    mine.merge(from_words<Monoid>([&](int w) { return shuffle(word(mine, w), lane() ^ mask); }));
  }
  return mine;
}

// Takes in this lane's elements of one row of a patch. The first of them is values.at[strip][first].
template <class Monoid, int Rows, int Cols>
GW_DEVICE void add_row(Monoid& state, Patch<Rows, Cols> patch, const Values<Rows, Cols>& values, int strip, int first) {
  // Most widths are whole patches, as the compiler can tell. One test then serves all elements.
  const bool is_cut = patch.cols % Cols != 0 || patch.col % Cols != 0;
  if (!is_cut && patch.col >= patch.cols) return;
  state.add([&](auto visit) GW_INLINE {
#pragma unroll
    for (int j = 0; j < Cols / 4; ++j) {
      const int i = j / 2 * 4 + first + j % 2;
      if (!is_cut || patch.col + 8 * (j / 2 + 1) <= patch.cols || patch.col_of(i) < patch.cols) {
        visit(values.at[strip][i], patch.col_of(i));
      }
    }
  });
}

// Of rows that a warp holds whole.
template <class Monoid, int Width, int Rows, int Cols>
GW_DEVICE RowValues<Rows, Monoid> row_reduce(const Values<Rows, Cols>& values) {
  return RowValues<Rows, Monoid>::from([&](int strip, int first) GW_INLINE {
    Monoid state;
    add_row(state, Patch<Rows, Cols>{0, 0, 0, Rows, Width}, values, strip, first);
    return merge_lanes<4>(state);
  });
}

}  // namespace gw
