// A per-column operand of a chain, such as a bias, in shared memory.
#pragma once

#include <chain/source.cuh>

namespace gw {

// It is widened once, and ordered so that a lane gets its four values of 16 columns with one load.
template <class Plan>
class ColumnTable : public Source {
  using Team = Block<32 * Plan::warps>;
  static constexpr int rounds = (Plan::padded + Team::size - 1) / Team::size;
  using T = typename Plan::Element;

 public:
  GW_DEVICE explicit ColumnTable(const Tensor<T>& from) : from_(from) {}

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk) {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int col = round * Team::size + Team::rank();
      const T* source = from_.data + walk.batch * from_.batch_stride + col * from_.col_stride;
      loaded_[round] = col < Plan::width ? ptx::load_global(source) : T{};
    }
  }

  GW_DEVICE void publish() {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const u32 col = round * Team::size + Team::rank();
      const u32 place = col / 16 * 16 + col % 8 / 2 * 4 + col % 16 / 8 * 2 + col % 2;
      if (col < Plan::padded) ptx::store_shared(address() + 4 * place, ptx::widen(loaded_[round]));
    }
    Team::sync();
  }

  template <int Rows, int Cols>
  GW_DEVICE Values<Rows, Cols> read(Patch<Rows, Cols> patch) const {
    Vector<float, 4> groups[Cols / 16];
#pragma unroll
    for (int g = 0; g < Cols / 16; ++g) {
      groups[g] = ptx::load_shared<Vector<float, 4>>(address() + 16 * (lane() & 3) + 4 * (patch.col + 16 * g));
    }
    return Values<Rows, Cols>::from([&](int, int i) { return groups[i / 8].at[i % 8 / 4 * 2 + i % 2]; });
  }

 private:
  static GW_DEVICE u32 address() { return ptx::shared_base() + Plan::offset; }

  const Tensor<T>& from_;
  T loaded_[rounds];
};

}  // namespace gw
