// The emulator's stand-in for the device library's ptx/ folder, which documents each of these functions. Those that
// are only declared here are defined in machine/, which is compiled once and which every kernel links against.
//
// This file includes no standard header, so kernels compile quickly and meet no macros that they would not meet under
// NVRTC.
#pragma once

#include <types.cuh>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define GW_INLINE
#define GW_SITE Site site = Site::here()

namespace gw::ptx {

// The line of the device library that issued an instruction. A default argument is evaluated where the call is
// written, so a last parameter GW_SITE lets a fault name that line while the library stays unchanged.
struct Site {
  const char* file;
  int line;
  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

enum class Format { f16, bf16, e4m3, e5m2, tf32 };

template <class T>
constexpr Format format_of = same<T, f16>    ? Format::f16
                             : same<T, bf16> ? Format::bf16
                             : same<T, e4m3> ? Format::e4m3
                             : same<T, tf32> ? Format::tf32
                                             : Format::e5m2;

// threads.cuh

int thread_index();
int block_index();
int block_count();
void sync_warp(GW_SITE);
void sync_block(GW_SITE);
void sync_threads(int barrier, int threads, GW_SITE);
void sync_cluster(GW_SITE);
u32 shuffle(u32 value, int lane, GW_SITE);
u32 matching_lanes(int value, GW_SITE);
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }
int uniform(int value, GW_SITE);
void wait_for_earlier_kernels();
inline bool elect() { return thread_index() % 32 == 0; }
inline void let_next_kernel_start() {}

template <int Registers>
void shrink_registers() {}

template <int Registers>
void grow_registers() {}

// barrier.cuh

void barrier_init(u32 barrier, int arrivals, GW_SITE);
void barrier_arrive_at(u32 barrier, int rank, GW_SITE);
void barrier_arrive_expecting(u32 barrier, int bytes, GW_SITE);
inline void barrier_arrive(u32 barrier, GW_SITE) { barrier_arrive_expecting(barrier, 0, site); }
void barrier_wait(u32 barrier, int parity, GW_SITE);
void fence_async_proxy();

// memory.cuh

enum class Access { read, write, async_read, async_write };

u32 shared_base();
void access_global(const void* address, int bytes, bool write, Site);
u8* access_shared(u32 address, int bytes, Access, Site);
u8* access_by_thread(u32 address, int bytes, Access, Site);
void move_matrices(u32* registers, u32 row, bool transpose, Access, Site);

template <class T>
T load_global(const T* from, GW_SITE) {
  access_global(from, sizeof(T), false, site);
  return *from;
}

template <class T>
void store_global(T* to, T value, GW_SITE) {
  access_global(to, sizeof(T), true, site);
  *to = value;
}

inline void prefetch_global(const void* address, GW_SITE) { access_global(address, 1, false, site); }
inline void prefetch_to_l1(const void* address, GW_SITE) { access_global(address, 1, false, site); }
inline Vector<float, 4> load_published(const Vector<float, 4>* from, GW_SITE) { return load_global(from, site); }
void fence_block();
inline void fence_gpu() { fence_block(); }

// Only one thread runs at a time, so these need no more care.
inline void add_global(float* to, float value, GW_SITE) { store_global(to, load_global(to, site) + value, site); }

inline void add_global(Vector<float, 4>* to, Vector<float, 4> values, GW_SITE) {
  const Vector<float, 4> before = load_global(to, site);
  for (int e = 0; e < 4; ++e) values.at[e] += before.at[e];
  store_global(to, values, site);
}

inline u64 atomic_exchange(u64* word, u64 value, GW_SITE) {
  const u64 before = load_global(word, site);
  store_global(word, value, site);
  return before;
}

inline u64 atomic_add(u64* word, u64 value, GW_SITE) {
  return atomic_exchange(word, load_global(word, site) + value, site);
}

inline u64 atomic_max(u64* word, u64 value, GW_SITE) {
  return atomic_exchange(word, load_global(word, site) < value ? value : *word, site);
}

inline u64 atomic_compare_exchange(u64* word, u64 expected, u64 value, GW_SITE) {
  return atomic_exchange(word, load_global(word, site) == expected ? value : *word, site);
}

template <class T>
T load_shared(u32 from, GW_SITE) {
  return *reinterpret_cast<const T*>(access_by_thread(from, sizeof(T), Access::read, site));
}

template <class T>
void store_shared(u32 to, T value, GW_SITE) {
  *reinterpret_cast<T*>(access_by_thread(to, sizeof(T), Access::write, site)) = value;
}

inline void leave_undefined(u32 address, int bytes, GW_SITE) {
  for (int at = 0; at < bytes; at += 16) __builtin_memset(access_shared(address + at, 16, Access::write, site), -1, 16);
  fence_async_proxy();
}

template <bool Transpose>
void load_matrices(u32* r, u32 row, GW_SITE) {
  move_matrices(r, row, Transpose, Access::read, site);
}

template <bool Transpose>
void store_matrices(u32 row, const u32* r, GW_SITE) {
  move_matrices(const_cast<u32*>(r), row, Transpose, Access::write, site);
}

void copy_async(u32 to, const void* from, int bytes, bool inside, Site);
void copy_async_arrive(u32 barrier, GW_SITE);
void copy_async_commit();
void copy_async_wait(int pending);

template <int Bytes>
void copy_async(u32 to, const void* from, bool inside, GW_SITE) {
  copy_async(to, from, Bytes, inside, site);
}

template <int Pending>
void copy_async_wait() {
  copy_async_wait(Pending);
}

// tma.cuh

inline void tma_prefetch_map(const TensorMap&) {}

// A box of a map, with its index along each axis.
struct Box {
  const TensorMap& map;
  u32 axes;
  i64 at[4];

  Box(const TensorMap& map, int inner, int outer, int batch) : map(map), axes(3), at{inner, outer, batch, 0} {}
  Box(const RaggedMap& map, int col, int row, int end)
      : map(map), axes(4), at{col, map.rows - end + row, end, map.rows} {}
};

void load_box(u32 to, u32 barrier, Box, u16 blocks, Site);  // into this block alone if `blocks` is 0
void store_box(u32 from, Box, Site);

template <class Map>
void tma_load(u32 to, u32 barrier, const Map& map, int inner, int outer, int batch, GW_SITE) {
  load_box(to, barrier, {map, inner, outer, batch}, 0, site);
}

template <class Map>
void tma_multicast(u32 to, u32 barrier, const Map& map, int inner, int outer, int batch, u16 blocks, GW_SITE) {
  load_box(to, barrier, {map, inner, outer, batch}, blocks, site);
}

template <class Map>
void tma_store(u32 from, const Map& map, int inner, int outer, int batch, GW_SITE) {
  store_box(from, {map, inner, outer, batch}, site);
}

void tma_store_commit();
void tma_store_wait(int pending);

template <int Pending>
void tma_store_wait() {
  tma_store_wait(Pending);
}

// mma.cuh

struct WgmmaShape {
  int n;
  Format a, b;
  bool transposed_a, transposed_b;
};

void mma(float* d, const u32* a, const u32* b, Format a_format, Format b_format, Site);
// The left operand is `registers`, or, if that is null, the descriptor `a`.
void wgmma(WgmmaShape, float* d, const u32* registers, u64 a, u64 b, bool accumulate, Site);
void wgmma_fence(GW_SITE);
void wgmma_commit(GW_SITE);
void wgmma_wait(int pending, Site);
void pin_accumulator(float& value, GW_SITE);

template <class A, class B>
void mma(float* d, const u32* a, const u32* b, GW_SITE) {
  static_assert(has_mma<A, B>, "no tensor-core instruction takes this pair of types");
  mma(d, a, b, format_of<A>, format_of<B>, site);
}

template <int N, class A, class B>
struct Wgmma {
  static_assert(has_mma<A, B>, "no tensor-core instruction takes this pair of types");
  static_assert(N % 8 == 0 && N >= 8 && N <= 256);

  template <bool TransposedB>
  static void issue(float (&d)[N / 2], const u32* a, u64 b, bool accumulate, GW_SITE) {
    wgmma({N, format_of<A>, format_of<B>, false, TransposedB}, d, a, 0, b, accumulate, site);
  }

  template <bool TransposedA, bool TransposedB>
  static void issue(float (&d)[N / 2], u64 a, u64 b, bool accumulate, GW_SITE) {
    wgmma({N, format_of<A>, format_of<B>, TransposedA, TransposedB}, d, nullptr, a, b, accumulate, site);
  }
};

template <int Pending>
void wgmma_wait(GW_SITE) {
  wgmma_wait(Pending, site);
}

inline void pin(u32) {}
inline void stop_hoisting(int) {}
inline void stop_hoisting_and_sinking(int) {}

// numbers.cuh

u32 encode(Format, float);
float decode(Format, u32);

template <class T>
u32 pack(float low, float high) {
  return encode(format_of<T>, low) | encode(format_of<T>, high) << 8 * sizeof(T);
}

inline u32 float_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float widen(float value) { return value; }
inline float widen(mask value) { return value.bits & 1; }
inline float widen(boolean value) { return value.bits != 0; }
inline float widen(int32 value) { return float(value.bits); }
inline float widen(int64 value) { return float(value.bits); }
inline float widen(tf32 value) { return bits_float(value.bits); }
inline float widen(e8m0 value) {
  return value.bits == 255 ? __builtin_nanf("") : __builtin_ldexpf(1, value.bits - 127);
}

inline u32 round_to_tf32(u32 bits) {
  return __builtin_isnan(bits_float(bits)) ? 0x7FFFFFFF : (bits + 0xFFF + (bits >> 13 & 1)) & tf32::kept;
}

template <class T>
T truncate(float x) {
  using Bits = decltype(T::bits);
  constexpr Bits largest = ~0ull >> (65 - 8 * sizeof(T));
  return {x != x ? 0 : x >= float(largest) ? largest : x <= -float(largest) ? -largest - 1 : Bits(x)};
}

template <class T>
float widen(T value) {
  return decode(format_of<T>, value.bits);
}

inline float maximum(float a, float b) { return a < b || b != b || (a == b && __builtin_signbit(a)) ? b : a; }
inline float minimum(float a, float b) { return a > b || b != b || (a == b && __builtin_signbit(b)) ? b : a; }

template <class T>
u32 pack_relu(float low, float high) {
  return pack<T>(maximum(low, 0), maximum(high, 0));
}

inline void are_nonzero(u32 pair, float& low, float& high) {
  low = (pair & 0x7FFF) != 0, high = (pair & 0x7FFF0000) != 0;
}
inline float scale_if_negative(float x, float scale) { return x < 0 ? x * scale : x; }
inline float subtract(float a, float b) { return a - b; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline float divide(float a, float b) { return a / b; }
inline float reciprocal(float x) { return 1 / x; }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }

// The GPU has these in fixed point, so small results are no more exact than large ones.
inline float fixed_point(float x) { return __builtin_rintf(x * 0x1p21f) * 0x1p-21f; }
template <bool MayBeSubnormal = true>
float log2(float x) {
  return fixed_point(__builtin_log2f(x));
}
inline float sin(float x) { return fixed_point(__builtin_sinf(x)); }
inline float cos(float x) { return fixed_point(__builtin_cosf(x)); }
inline float exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }  // the GPU flushes subnormal results

}  // namespace gw::ptx

#undef GW_SITE
