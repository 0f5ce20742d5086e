// The tensor cores: mma.sync, and what surrounds wgmma.
#pragma once

namespace gw::ptx {

#define GW_MMA(shape_and_types)                                                                                  \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d (16 x 8) += a (16 rows) @ b (8 rows).T, over 32 bytes of K.
template <class A, class B>
GW_DEVICE void mma(float* d, const u32* a, const u32* b) {
  static_assert(has_mma<A, B>, "no tensor-core instruction takes this pair of types");
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 4
  static_assert(!is_fp8<A>, "FP8 on sm_89 needs CUDA 12.4 or later; update nvcc or NVRTC");
#endif
#if GW_ARCH >= 80
  if constexpr (same<A, f16>) GW_MMA("m16n8k16.row.col.f32.f16.f16");
  if constexpr (same<A, bf16>) GW_MMA("m16n8k16.row.col.f32.bf16.bf16");
  if constexpr (same<A, tf32>) GW_MMA("m16n8k8.row.col.f32.tf32.tf32");
  if constexpr (same<A, e4m3> && same<B, e4m3>) GW_MMA("m16n8k32.row.col.f32.e4m3.e4m3");
  if constexpr (same<A, e4m3> && same<B, e5m2>) GW_MMA("m16n8k32.row.col.f32.e4m3.e5m2");
  if constexpr (same<A, e5m2> && same<B, e4m3>) GW_MMA("m16n8k32.row.col.f32.e5m2.e4m3");
  if constexpr (same<A, e5m2> && same<B, e5m2>) GW_MMA("m16n8k32.row.col.f32.e5m2.e5m2");
#else
  static_assert(same<A, f16>, "Turing's tensor cores take fp16 only");
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
}

#undef GW_MMA

// d (64 x N) = a @ b.T over 32 bytes of K, plus d if `accumulate`; a is registers or a descriptor.
// An instruction names each of its registers, so the shapes that a kernel uses are generated, into
// ptx/wgmma_shapes.cuh.
template <int N, class A, class B>
struct Wgmma {
  static_assert(has_mma<A, B>, "no tensor-core instruction takes this pair of types");
};

GW_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GW_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
GW_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that wgmma runs on after it is issued. This keeps a register's uses on
// their own side of a fence or a wait.
GW_DEVICE void pin_accumulator(float& value) { asm volatile("" : "+f"(value)::"memory"); }
GW_DEVICE void pin(u32 value) { asm volatile("" ::"r"(value) : "memory"); }

// ptxas moves work around wgmmas with little regard for registers, and then spills. Each of these is a
// branch that is never taken, to stop that. Calls with the same `id` would be merged.
#define GW_NEVER(instruction)                                                      \
  asm volatile(                                                                    \
      "{ .reg .pred never; .reg .s32 bytes; mov.u32 bytes, %%dynamic_smem_size;\n" \
      "setp.eq.s32 never, bytes, %0; @never " instruction "; }" ::"r"(-1 - id)     \
      : "memory")

// Later wgmmas do not move above this.
GW_DEVICE void stop_hoisting(int id) { GW_NEVER("exit"); }

// Nor do earlier conversions move below this. A trap makes ptxas forget what grow_registers has given.
GW_DEVICE void stop_hoisting_and_sinking(int id) { GW_NEVER("trap"); }

#undef GW_NEVER

}  // namespace gw::ptx
