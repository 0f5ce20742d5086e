// The ways in which a warp writes a patch of an output. None writes outside the output.
#pragma once

#include <tile/fragment.cuh>

namespace gw {

// From registers. If Aligned, rows are contiguous whole multiples of 16 bytes; else anything goes.
template <class T, bool Aligned>
class DirectStore {
 public:
  GW_DEVICE explicit DirectStore(const Tensor<T>& to) : to_(to) {}

  template <int Rows, int Cols>
  GW_DEVICE void write(Patch<Rows, Cols> patch, const Values<Rows, Cols>& values) const {
#pragma unroll
    for (int r = 0; r < Rows / 8; ++r) {
      const int strip = r / 2, first = 2 * (r % 2), row = patch.row_of(strip, first);
      T* const line = to_.data + patch.batch * to_.batch_stride + row * to_.row_stride;
#pragma unroll
      for (int i = first; i < Cols / 2; i += 8) {
        write_16_columns(line, row < patch.rows, patch.col_of(i), patch.cols, values.at[strip] + i);
      }
    }
  }

 private:
  // This lane holds v[0] and v[1] at `col`, and v[4] and v[5] eight columns on.
  GW_DEVICE void write_16_columns(T* line, bool inside, int col, int cols, const float* v) const {
    if constexpr (!Aligned) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int c = col + e % 2 + 8 * (e / 2);
        if (inside && c < cols) ptx::store_global(line + c * to_.col_stride, narrow<T>(v[e % 2 + 4 * (e / 2)]));
      }
    } else if constexpr (same<T, float>) {
      if (inside && col < cols) put(line + col, Vector<float, 2>{v[0], v[1]});
      if (inside && col + 8 < cols) put(line + col + 8, Vector<float, 2>{v[4], v[5]});
    } else {
      // Neighbours trade a pair, so that each holds four adjacent elements and a row fills whole sectors.
      const bool odd = lane() & 1;
      const u32 near = ptx::pack<T>(v[0], v[1]), far = ptx::pack<T>(v[4], v[5]);
      const u32 traded = ptx::shuffle(odd ? near : far, lane() ^ 1);
      const u32 low = odd ? traded : near, high = odd ? far : traded;
      col += odd ? 6 : 0;
      if (!inside || col >= cols) return;
      if constexpr (sizeof(T) == 2) put(line + col, Vector<u32, 2>{low, high});
      if constexpr (sizeof(T) == 1) put(line + col, low | high << 16);
    }
  }

  template <class Several>
  static GW_DEVICE void put(T* to, Several values) {
    ptx::store_global(reinterpret_cast<Several*>(to), values);
  }

  const Tensor<T>& to_;
};

// Rounds a patch into a box of shared memory.
template <class Tile>
GW_DEVICE void stage(u32 box, const Values<Tile::rows, Tile::cols>& values) {
  using T = typename Tile::Element;
  constexpr bool by_matrices = sizeof(T) == 2 && GW_ARCH >= 90;
  constexpr Patch<Tile::rows, Tile::cols> whole = {};
#pragma unroll
  for (int strip = 0; strip < values.strips; ++strip) {
    const float* v = values.at[strip];
#pragma unroll
    for (int i = 0; i < values.count; i += by_matrices ? 8 : 2) {
      const int row = whole.row_of(strip, i), col = whole.col_of(i);
      if constexpr (by_matrices) {
        u32 pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) pairs[j] = ptx::pack<T>(v[i + 2 * j], v[i + 2 * j + 1]);
        ptx::store_matrices<Tile::transposed>(box + Tile::matrices(16 * strip, 2 * i), pairs);
      } else if constexpr (Tile::transposed) {
        ptx::store_shared(box + Tile::offset(col, row), narrow<T>(v[i]));
        ptx::store_shared(box + Tile::offset(col + 1, row), narrow<T>(v[i + 1]));
      } else if constexpr (same<T, float>) {
        ptx::store_shared(box + Tile::offset(row, col), Vector<float, 2>{v[i], v[i + 1]});
      } else {
        using Pair = typename Choose<sizeof(T) == 2, u32, u16>::Type;
        ptx::store_shared(box + Tile::offset(row, col), Pair(ptx::pack<T>(v[i], v[i + 1])));
      }
    }
  }
}

// Through shared memory, a box at a time. Each warp stages its own rows, so no two warps ever meet.
template <class Plan, class Map = TensorMap>
class TmaStore {
  using Tile = typename Plan::Tile;
  using T = typename Tile::Element;
  static_assert(Tile::inner == Tile::panel && Plan::offset % Tile::alignment == 0);

 public:
  GW_DEVICE explicit TmaStore(const Map& to)
      : to_(to), staging_(ptx::shared_base() + Plan::offset + warp_index() * Plan::stages * Tile::bytes) {
    if (warp_index() == 0 && Warp::leads()) ptx::tma_prefetch_map(to);
  }

  // Shared memory must outlive the last box's read.
  GW_DEVICE ~TmaStore() {
    if (Warp::leads()) ptx::tma_store_wait<0>();
  }

  template <int Cols>
  GW_DEVICE void write(Patch<Tile::rows, Cols> patch, const Values<Tile::rows, Cols>& values) {
    static_assert(Cols % Tile::cols == 0);
#pragma unroll
    for (int c = 0; c < Cols; c += Tile::cols) {
      const u32 box = staging_ + stage_ * Tile::bytes;
      stage_ = stage_ + 1 == Plan::stages ? 0 : stage_ + 1;
      if (Warp::leads()) ptx::tma_store_wait<Plan::stages - 1>();
      Warp::sync();
      stage<Tile>(box, values.template columns<Tile::cols>(c));
      ptx::fence_async_proxy();
      Warp::sync();
      if (Warp::leads()) {
        const int col = patch.col + c;
        ptx::tma_store(box, to_, Tile::transposed ? patch.row : col, Tile::transposed ? col : patch.row, patch.batch);
        ptx::tma_store_commit();
      }
    }
  }

 private:
  const Map& to_;
  const u32 staging_;
  int stage_ = 0;
};

// For contiguous rows that TMA cannot take, such as GPT-2's 50257 logits. From registers, each instruction would write
// a little of eight rows. So a box goes through shared memory, and the lanes then write along one row, Plan::unit
// elements each. With Adds, they add to what is there.
template <class Plan, bool Adds = false>
class RowStore {
  using Tile = typename Plan::Tile;
  using T = typename Tile::Element;
  using Unit = typename Choose<Adds, Vector<T, Plan::unit>, Packet<Plan::unit * sizeof(T)>>::Type;
  static constexpr int across = Tile::cols / Plan::unit, lanes = across < 32 ? across : 32, down = 32 / lanes;
  static_assert(!Tile::transposed && Tile::rows % down == 0);

 public:
  GW_DEVICE explicit RowStore(const Tensor<T>& to)
      : to_(to), box_(ptx::shared_base() + Plan::offset + warp_index() * Tile::bytes) {}

  template <int Cols>
  GW_DEVICE void write(Patch<Tile::rows, Cols> patch, const Values<Tile::rows, Cols>& values) const {
    const int row = lane() / lanes, col = lane() % lanes * Plan::unit;
#pragma unroll
    for (int c = 0; c < Cols; c += Tile::cols) {
      Warp::sync();  // the box before has been read
      stage<Tile>(box_, values.template columns<Tile::cols>(c));
      Warp::sync();
      const int rows_left = patch.rows - patch.row - row, cols_left = patch.cols - patch.col - c - col;
      T* line = to_.data + patch.batch * to_.batch_stride + (patch.row + row) * to_.row_stride + patch.col + c + col;
#pragma unroll
      for (int r = 0; r < Tile::rows; r += down, line += down * to_.row_stride) {
#pragma unroll
        for (int i = 0; i < Tile::cols; i += lanes * Plan::unit) {
          const Unit unit =
              ptx::load_shared<Unit>(box_ + Tile::unswizzled(r - r % 8, 0) + Tile::offset(r % 8 + row, i + col));
          if (r < rows_left && i < cols_left) {
            if constexpr (Adds) ptx::add_global(reinterpret_cast<Unit*>(line + i), unit);
            if constexpr (!Adds) ptx::store_global(reinterpret_cast<Unit*>(line + i), unit);
          }
        }
      }
    }
  }

 private:
  const Tensor<T>& to_;
  const u32 box_;
};

}  // namespace gw
