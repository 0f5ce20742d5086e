// What the emulated machine offers to kernels. It includes no standard header, so kernels compile quickly
// and meet no macros that they would not meet under NVRTC.
#pragma once

#include <types.cuh>

namespace gw::emulated {

// The line of the device library that issued an instruction.
struct Site {
  const char* file;
  int line;
  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

enum class Format { f16, bf16, e4m3, e5m2 };

template <class T>
constexpr Format format_of = same<T, f16>    ? Format::f16
                             : same<T, bf16> ? Format::bf16
                             : same<T, e4m3> ? Format::e4m3
                                             : Format::e5m2;

u32 encode(Format, float);
float decode(Format, u32);

int thread_index();
int block_index();
int block_count();
u32 shared_base();
void sync_warp(Site);
void sync_block(Site);
void sync_threads(int barrier, int threads, Site);
void sync_cluster(Site);
u32 shuffle(u32 value, int lane, Site);
int uniform(int value, Site);
void wait_for_earlier_kernels();

void access_global(const void* address, int bytes, bool write, Site);
void load_shared(void* to, u32 from, int bytes, Site);
void store_shared(u32 to, const void* from, int bytes, Site);
void load_matrices(u32* registers, u32 row, bool transpose, Site);
void store_matrices(u32 row, const u32* registers, bool transpose, Site);
void fence_async_proxy();

void barrier_init(u32 barrier, int arrivals, Site);
void barrier_arrive(u32 barrier, int expected_bytes, Site);
void barrier_arrive_at(u32 barrier, int rank, Site);
void barrier_wait(u32 barrier, int parity, Site);

void copy_async(u32 to, const void* from, int bytes, int valid, Site);
void copy_async_arrive(u32 barrier, Site);
void copy_async_commit();
void copy_async_wait(int pending);
// `blocks` has a bit for each block of the cluster that gets the box, or is 0 for this one alone.
void tma_load(u32 to, u32 barrier, const TensorMap&, int inner, int outer, int batch, u16 blocks, Site);
void tma_store(u32 from, const TensorMap&, int inner, int outer, int batch, Site);
void tma_store_commit();
void tma_store_wait(int pending);

struct WgmmaShape {
  int n;
  Format a, b;
  bool transposed_a, transposed_b;
};

void mma(float* d, const u32* a, const u32* b, Format a_format, Format b_format, Site);
// The left operand is `registers`, or, if that is null, the descriptor `a`.
void wgmma(WgmmaShape, float* d, const u32* registers, u64 a, u64 b, bool accumulate, Site);
void wgmma_fence(Site);
void wgmma_commit(Site);
void wgmma_wait(int pending, Site);
void check_settled(const float* sum, Site);

}  // namespace gw::emulated
