// A kind of copy whose tile has lines from anywhere, which TMA cannot load. They are whole chunks of 16 bytes.
#pragma once

#include <groups.cuh>
#include <pipeline/copy.cuh>

namespace gw {

struct Gather : CpAsync<16> {
  template <class T>
  using Source = Gathered<T>;

  // A thread keeps its column of chunks in each panel. It looks its lines up once for all of K, unless the tile is
  // transposed, as in a weight's gradient. Then K runs over the gathered rows, and each stage has others.
  template <class Tile, class Team>
  class Reader {
    using T = typename Tile::Element;
    static constexpr int across = Tile::panel / Tile::chunk, down = Team::size / across;
    static constexpr int rounds = (Tile::outer + down - 1) / down;
    static constexpr int ahead = 4 * Tile::outer;  // the lines by which L1 gets the indices before they are needed
    static_assert(Team::size % across == 0 && down % 8 == 0);

   public:
    GW_DEVICE Reader(const Gathered<T>& from, Window at) : from_(&from) {
      const int inner = (Tile::transposed ? at.row : at.col) + col();
      origin_ = from.table.data + inner, inner_left_ = (Tile::transposed ? at.rows : at.cols) - inner;
      first_ = (Tile::transposed ? at.col : at.row) + line(), end_ = Tile::transposed ? at.cols : at.rows;
      if (Tile::transposed && first_ + col() * ahead / Tile::panel < end_) prefetch(col() * ahead / Tile::panel);
      look_up();
    }

    GW_DEVICE void advance() {
      if constexpr (Tile::transposed) {
        if (const int far = ahead + col() * Tile::outer / Tile::panel; first_ + far < end_) prefetch(far);
        first_ += Tile::outer, look_up();
      } else {
        origin_ += Tile::cols, inner_left_ -= Tile::cols;
      }
    }

    GW_DEVICE void issue(u32 to, u32) const { issue_whole(to, 0, 1); }
    GW_DEVICE int whole_tiles() const { return ~0u >> 1; }  // none takes longer than another

    GW_DEVICE void issue_whole(u32 to, int part, int parts) const {
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        if (round * parts / rounds != part || (Tile::outer % down && round * down + line() >= Tile::outer)) continue;
        const T* const source = origin_ + sources_[round] * from_->table.row_stride;
#pragma unroll
        for (int i = 0; i < Tile::inner; i += Tile::panel) {
          const u32 place = Tile::unswizzled(round * down, i) + Tile::offset(line(), col());
          ptx::copy_async<16>(to + place, source + i, from_->has(sources_[round]) && i < inner_left_);
        }
      }
    }

    static GW_DEVICE void prepare(u32, const Gathered<T>&) {}

   private:
    static GW_DEVICE int line() { return u32(Team::rank()) / across; }
    static GW_DEVICE int col() { return u32(Team::rank()) % across * Tile::chunk; }

    GW_DEVICE void prefetch(int lines) const { ptx::prefetch_to_l1(from_->index.address(0, first_ + lines, 0)); }

    GW_DEVICE void look_up() {
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        sources_[round] = first_ + round * down < end_ ? from_->index_at(first_ + round * down) : -1;
      }
    }

    const Gathered<T>* from_;
    const T* origin_;
    int inner_left_, first_, end_, sources_[rounds];
  };
};

}  // namespace gw
