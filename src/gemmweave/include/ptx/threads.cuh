// Where a thread is, and how threads meet.
#pragma once

namespace gw::ptx {

GW_DEVICE int thread_index() { return threadIdx.x; }
GW_DEVICE int block_index() { return blockIdx.x; }
GW_DEVICE int block_count() { return gridDim.x; }

GW_DEVICE void sync_warp() { __syncwarp(); }
GW_DEVICE void sync_block() { __syncthreads(); }

// Whole warps, `threads` in all, meet at one of the block's barriers. sync_block uses number 0.
GW_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

GW_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

GW_DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }

// A bit for each of the warp's lanes that has this lane's value.
GW_DEVICE u32 matching_lanes(int value) { return __match_any_sync(~0u, value); }
GW_DEVICE int count_bits(u32 bits) { return __popc(bits); }

// Lane 0's value. The compiler then knows that the warp agrees, and can use its uniform registers.
GW_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True in one lane of a converged warp, and always in the same one.
GW_DEVICE bool elect() {
#if GW_ARCH >= 90
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
#else
  return threadIdx.x % 32 == 0;
#endif
}

// A warpgroup hands registers back, or waits until it has been handed enough.
template <int Registers>
GW_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
GW_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// With dependent launch a kernel may start early. It must touch no global memory before this returns.
GW_DEVICE void wait_for_earlier_kernels() {
  if constexpr (GW_ARCH >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

GW_DEVICE void let_next_kernel_start() {
  if constexpr (GW_ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace gw::ptx
