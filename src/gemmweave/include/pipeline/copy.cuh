// The ways in which a tile reaches shared memory. Each brings its own wait, and a Slot hands out its tile
// only through that wait, so one kind's copy can never meet another kind's synchronisation.
//
// A kind of copy has:
//   Reader       a tile's place in its tensor, and what the team that loads it does:
//     prepare        sets up a barrier, in one thread
//     issue, advance the first moves the tile, or starts to, and the second steps along K
//     close          follows `issue` where the same team reads the tile
//     hand_over      follows it where another team reads: each producer arrives once at the barrier
//   wait, take_over  return once the tile can be read, after `close` and after `hand_over`
//   close_stage, wait_stage   close and wait, for a ring that a whole block fills in order, meeting after each wait
#pragma once

#include <tile/shared.cuh>

namespace gw {

// Where a tile starts in its tensor, and where the tensor ends. Every kind fills what lies beyond with zeros.
struct Window {
  int batch, row, col, rows, cols;
};

// A window in the terms of a tile's inner and outer axes, for the kinds that compute their own addresses.
template <class Tile>
struct Region {
  const typename Tile::Element* origin;
  i64 outer_stride, inner_stride;
  int outer_left, inner_left;

  GW_DEVICE Region(const Tensor<typename Tile::Element>& from, Window at, bool contiguous)
      : origin(from.address(at.batch, at.row, at.col)),
        outer_stride(Tile::transposed ? from.col_stride : from.row_stride),
        inner_stride(contiguous         ? 1
                     : Tile::transposed ? from.row_stride
                                        : from.col_stride),
        outer_left(Tile::transposed ? at.cols - at.col : at.rows - at.row),
        inner_left(Tile::transposed ? at.rows - at.row : at.cols - at.col) {}

  GW_DEVICE void advance() {
    origin += Tile::cols * (Tile::transposed ? outer_stride : inner_stride);
    (Tile::transposed ? outer_left : inner_left) -= Tile::cols;
  }

  // How many elements of the line lie inside the tensor from (o, i) on; it may be negative. Compare this,
  // never a clamped copy: for sm_90, ptxas 13.0 folds `clamp(n, 0, 8) == 8` into one instruction, wrongly.
  GW_DEVICE int left(int o, int i) const { return o < outer_left ? inner_left - i : 0; }
};

// What a kind of copy does at each of those moments, unless it says otherwise.
struct CopyDefaults {
  static constexpr int groups = 0;  // how many groups of cp.async `close_stage` commits, for `wait_stage` to count
  static constexpr bool is_tma = false;

  template <class T>
  using Source = Tensor<T>;
  static GW_DEVICE void take_over(u32 barrier, int phase) { ptx::barrier_wait(barrier, phase); }
  static GW_DEVICE void close_stage() {}
};

// One thread starts the copy engine, which counts the bytes into a barrier. A box has Box outer rows.
template <int Box, class Map = TensorMap>
struct Tma : CopyDefaults {
  // It writes through the async proxy, and so can overtake an ldmatrix that was issued before a barrier. Whoever read
  // the memory that way must run ptx::fence_async_proxy before giving it up.
  static constexpr bool is_tma = true;

  template <class T>
  using Source = Map;

  template <class Tile, class Team>
  struct Reader {
    const Map* from;
    Window at;

    GW_DEVICE Reader(const Map& map, Window window) : from(&map), at(window) {}
    GW_DEVICE void advance() { at.col += Tile::cols; }

    GW_DEVICE void issue(u32 to, u32 barrier) const {
      if (!Team::leads()) return;
      ptx::barrier_arrive_expecting(barrier, Tile::bytes);
      load_share<Tile, 1>(to, barrier, *from, at, 0, 0);
    }

    static GW_DEVICE void prepare(u32 barrier, const Map& map) {
      ptx::barrier_init(barrier, 1);
      ptx::tma_prefetch_map(map);
    }

    static GW_DEVICE void close(u32) {}
    static GW_DEVICE void hand_over(u32 barrier) {
      if (!Team::leads()) ptx::barrier_arrive(barrier);
    }
  };

  // Where Shares blocks need the same tile, each loads its share into all of them: those of `blocks`.
  template <class Tile, int Shares>
  static GW_DEVICE void load_share(u32 to, u32 barrier, const Map& from, Window at, int share, u16 blocks) {
    constexpr int lines = Tile::outer / Shares;
    static_assert(Box <= 256 && Box % 8 == 0 && lines % Box == 0);
    const int inner = Tile::transposed ? at.row : at.col, outer = Tile::transposed ? at.col : at.row;
#pragma unroll
    for (int i = 0; i < Tile::inner; i += Tile::panel) {
#pragma unroll
      for (int line = 0; line < lines; line += Box) {
        const int o = share * lines + line;
        const u32 box = to + Tile::unswizzled(o, i);
        if constexpr (Shares == 1) ptx::tma_load(box, barrier, from, inner + i, outer + o, at.batch);
        if constexpr (Shares > 1) ptx::tma_multicast(box, barrier, from, inner + i, outer + o, at.batch, blocks);
      }
    }
  }

  static GW_DEVICE void wait(u32 barrier, int phase) { ptx::barrier_wait(barrier, phase); }

  template <int Pending>
  static GW_DEVICE void wait_stage(u32 barrier, int phase) {
    wait(barrier, phase);
  }
};

// Every thread starts copies of Bytes each, and later learns that its own have landed.
template <int Bytes>
struct CpAsync : CopyDefaults {
  template <class Tile, class Team>
  class Reader : public Region<Tile> {
    using T = typename Tile::Element;
    static constexpr u32 count = Bytes / sizeof(T), across = Tile::inner / count, chunks = Tile::outer * across;
    static constexpr u32 rounds = (chunks + Team::size - 1) / Team::size;
    // If the team covers whole lines, a thread keeps its column, and its own offset goes into the origin.
    static constexpr bool whole_lines = Team::size % across == 0;

   public:
    GW_DEVICE Reader(const Tensor<T>& from, Window at) : Region<Tile>(from, at, true) {
      const u32 rank = Team::rank();
      if (whole_lines) this->origin += rank / across * this->outer_stride + rank % across * count;
    }

    GW_DEVICE void issue(u32 to, u32) const {
      if (whole_tiles() > 0) return issue_whole(to, 0, 1);
      issue_rounds<true>(to, 0, rounds);
    }

    // How many tiles from here on lie wholly inside the tensor. Those take a fifth of the instructions
    // and no branch, so a caller can spread each over several parts, between its other work.
    GW_DEVICE int whole_tiles() const {
      const int rows = Tile::transposed ? this->inner_left : this->outer_left;
      return rows >= Tile::rows ? (Tile::transposed ? this->outer_left : this->inner_left) / Tile::cols : 0;
    }

    GW_DEVICE void issue_whole(u32 to, int part, int parts) const {
      issue_rounds<false>(to, rounds * part / parts, rounds * (part + 1) / parts);
    }

    static GW_DEVICE void prepare(u32 barrier, const Tensor<T>&) { ptx::barrier_init(barrier, Team::size); }
    static GW_DEVICE void close(u32 barrier) { ptx::copy_async_arrive(barrier); }
    static GW_DEVICE void hand_over(u32 barrier) { close(barrier); }

   private:
    template <bool Clipped>
    GW_DEVICE void issue_rounds(u32 to, u32 begin, u32 end) const {
      const u32 rank = Team::rank();
#pragma unroll(Clipped ? 2 : 16)
      for (u32 first = begin * Team::size; first < end * Team::size; first += Team::size) {
        if (chunks % Team::size != 0 && first + rank >= chunks) break;
        const u32 down = whole_lines ? first / across : 0, chunk = whole_lines ? rank : first + rank;
        const u32 o = chunk / across, i = chunk % across * count;
        const int left = Clipped ? this->left(down + o, i) : count;
        const T* source = this->origin + (whole_lines ? down * this->outer_stride : o * this->outer_stride + i);
        const u32 place = Tile::unswizzled(down - down % 8, 0) + Tile::offset(down % 8 + o, i);
        if (left > 0 && left < int(count)) {
          copy_cut_chunk(to + place, source, left);
        } else {
          ptx::copy_async<Bytes>(to + place, source, left > 0);
        }
      }
    }

    // cp.async can read part of a chunk, but compute-sanitizer counts that as a read of all of it.
    static GW_DEVICE void copy_cut_chunk(u32 to, const T* from, int valid) {
#pragma unroll 1
      for (int e = 0; e < int(count); ++e)
        ptx::store_shared(to + e * sizeof(T), e < valid ? ptx::load_global(from + e) : T{});
      ptx::fence_block();  // the wait for cp.async then covers these stores too
    }
  };

  static GW_DEVICE void wait(u32 barrier, int phase) {
    ptx::barrier_wait(barrier, phase);
    ptx::fence_async_proxy();  // to wgmma, cp.async's writes are ordinary ones
  }

  static GW_DEVICE void take_over(u32 barrier, int phase) { wait(barrier, phase); }

  static constexpr int groups = 1;
  static GW_DEVICE void close_stage() { ptx::copy_async_commit(); }
  template <int Pending>
  static GW_DEVICE void wait_stage(u32, int) {
    ptx::copy_async_wait<Pending>();
  }
};

// Through registers, at any stride and alignment, or 16 bytes at a time if Aligned. Its own team
// needs no barrier, but meets in `close`.
template <bool Aligned>
struct Sync : CopyDefaults {
  template <class Tile, class Team>
  class Reader : public Region<Tile> {
   public:
    GW_DEVICE Reader(const Tensor<typename Tile::Element>& from, Window at) : Region<Tile>(from, at, Aligned) {}

    GW_DEVICE void issue(u32 to, u32) const {
      constexpr int across = Tile::inner / Tile::chunk, chunks = Tile::outer * across;
      constexpr int rounds = (chunks + Team::size - 1) / Team::size, most = Aligned ? 4 : 2;
      constexpr int together = rounds < most ? rounds : most;  // loads in flight before the first store
#pragma unroll 1
      for (u32 first = Team::rank(); first < chunks; first += together * Team::size) {
        Vector<u32, 4> data[together];
#pragma unroll
        for (u32 j = 0, c = first; j < together; ++j, c += Team::size) {
          if (c < chunks) data[j] = load(c / across, c % across * Tile::chunk);
        }
#pragma unroll
        for (u32 j = 0, c = first; j < together; ++j, c += Team::size) {
          if (c < chunks) ptx::store_shared(to + Tile::offset(c / across, c % across * Tile::chunk), data[j]);
        }
      }
    }

    static GW_DEVICE void prepare(u32, const Tensor<typename Tile::Element>&) {}

    static GW_DEVICE void close(u32) {
      ptx::fence_async_proxy();
      Team::sync();
    }

    static GW_DEVICE void hand_over(u32 barrier) {
      ptx::fence_async_proxy();
      ptx::barrier_arrive(barrier);
    }

   private:
    GW_DEVICE Vector<u32, 4> load(int o, int i) const {
      constexpr int per_word = Tile::chunk / 4, bits = 32 / per_word;
      const int left = this->left(o, i);
      const i64 step = this->inner_stride;
      const auto* source = this->origin + o * this->outer_stride + i * step;
      if (Aligned && left >= Tile::chunk) return ptx::load_global(reinterpret_cast<const Vector<u32, 4>*>(source));
      Vector<u32, 4> data = {};
#pragma unroll
      for (int e = 0; e < Tile::chunk; ++e) {
        if (e < left) data.at[e / per_word] |= bits_of(ptx::load_global(source + e * step)) << e % per_word * bits;
      }
      return data;
    }
  };

  static GW_DEVICE void wait(u32, int) {}

  template <int Pending>
  static GW_DEVICE void wait_stage(u32, int) {}
};

// Room for one tile, which Team fills by Copy again and again.
template <class Tile, class Copy, class Team>
class Slot {
  using Reader = typename Copy::template Reader<Tile, Team>;

 public:
  using Source = typename Copy::template Source<typename Tile::Element>;

  GW_DEVICE Slot(u32 address, u32 barrier) : address_(address), barrier_(barrier) {}

  // Called by one thread. The block must meet between this and the first `start`.
  GW_DEVICE void prepare(const Source& from) const { Reader::prepare(barrier_, from); }

  // Called by the whole team, once everyone has finished with the previous tile.
  GW_DEVICE void start(const Source& from, Window at) const {
    Reader(from, at).issue(address_, barrier_);
    Reader::close(barrier_);
  }

  // `phase` is 0 for the slot's first tile, and alternates. `again` skips a wait that this thread has made.
  GW_DEVICE Ready<Tile> wait(int phase, bool again = false) const {
    if (!again) Copy::wait(barrier_, phase);
    return Landed(address_).tile<Tile>();
  }

 private:
  u32 address_, barrier_;
};

}  // namespace gw
