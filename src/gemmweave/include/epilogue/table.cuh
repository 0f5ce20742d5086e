// A per-column operand of a persistent kernel, such as a bias, in shared memory.
#pragma once

#include <pipeline/source.cuh>
#include <tile/fragment.cuh>

namespace gw {

// It is widened once, and ordered so that a lane gets its four values of 16 columns with one load. If accumulators
// start from it, each pair is held for both of a lane's rows, so that a load fills four accumulators as they lie in
// registers.
template <class Plan>
class ColumnTable : public Source {
  using Team = Block<32 * Plan::warps>;
  static constexpr int rounds = (Plan::padded + Team::size - 1) / Team::size;
  using T = typename Plan::Element;

 public:
  GW_DEVICE explicit ColumnTable(const Tensor<T>& from) : from_(from) {}

  template <class Walk>
  GW_DEVICE void start(const Walk& walk) {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int col = round * Team::size + Team::rank();
      const T* source = from_.address(walk.batch, 0, col);
      loaded_[round] = col < Plan::width ? ptx::load_global(source) : T{};
    }
  }

  GW_DEVICE void publish() {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const u32 col = round * Team::size + Team::rank();
      const auto put = [&](u32 place) { ptx::store_shared(address() + 4 * place, ptx::widen(loaded_[round])); };
      if (col >= Plan::padded) continue;
      if constexpr (Plan::starts_accumulators) {
        put(col / 2 * 4 + col % 2), put(col / 2 * 4 + col % 2 + 2);
      } else {
        put(col / 16 * 16 + col % 8 / 2 * 4 + col % 16 / 8 * 2 + col % 2);
      }
    }
    Team::sync();
  }

  template <int Rows, int Cols>
  GW_DEVICE Values<Rows, Cols> read(Patch<Rows, Cols> patch) const {
    constexpr int per_load = Plan::starts_accumulators ? 8 : 16;  // columns
    const u32 first = address() + 16 * (lane() & 3) + 64 / per_load * patch.col;
    Vector<float, 4> groups[Cols / per_load];
#pragma unroll
    for (int g = 0; g < Cols / per_load; ++g) groups[g] = ptx::load_shared<Vector<float, 4>>(first + 64 * g);
    return Values<Rows, Cols>::from([&](int, int i) {
      return Plan::starts_accumulators ? groups[i / 4].at[i % 4] : groups[i / 8].at[i % 8 / 4 * 2 + i % 2];
    });
  }

 private:
  static GW_DEVICE u32 address() { return ptx::shared_base() + Plan::offset; }

  const Tensor<T>& from_;
  T loaded_[rounds];
};

}  // namespace gw
