// The tensor memory accelerator (sm_90 on). A map has three axes, inner, outer and batch, unless it is ragged.
#pragma once

namespace gw::ptx {

GW_DEVICE void tma_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Hopper says ::cluster even for the block's own memory, since ::cta came only with CUDA 12.8. Later cards must say
// ::cta: on sm_120, ::cluster becomes a call into the driver.
#if __CUDA_ARCH__ == 900
#define GW_OWN_SHARED "shared::cluster"
#else
#define GW_OWN_SHARED "shared::cta"
#endif

// Starts loading a box. What lies outside the tensor arrives as zeros, and counts toward the barrier too.
GW_DEVICE void tma_load(u32 to, u32 barrier, const TensorMap& map, int inner, int outer, int batch) {
  asm volatile("cp.async.bulk.tensor.3d." GW_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5}], [%1];" ::"r"(to),
               "r"(barrier), "l"(&map), "r"(inner), "r"(outer), "r"(batch)
               : "memory");
}

GW_DEVICE void tma_load(u32 to, u32 barrier, const RaggedMap& map, int col, int row, int end) {
  asm volatile("cp.async.bulk.tensor.4d." GW_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(to),
               "r"(barrier), "l"(&map), "r"(col), "r"(map.rows - end + row), "r"(end), "r"(map.rows)
               : "memory");
}

#undef GW_OWN_SHARED

// The same, into every block of the cluster whose bit is set, each with its own barrier at this place.
GW_DEVICE void tma_multicast(u32 to, u32 barrier, const TensorMap& map, int inner, int outer, int batch, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(inner), "r"(outer), "r"(batch), "h"(blocks)
      : "memory");
}

GW_DEVICE void tma_multicast(u32 to, u32 barrier, const RaggedMap& map, int col, int row, int end, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%2, {%3, %4, %5, %6}], [%1], %7;" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(col), "r"(map.rows - end + row), "r"(end), "r"(map.rows), "h"(blocks)
      : "memory");
}

// Starts storing a box, clipped to the tensor.
GW_DEVICE void tma_store(u32 from, const TensorMap& map, int inner, int outer, int batch) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];" ::"r"(from), "l"(&map),
               "r"(inner), "r"(outer), "r"(batch)
               : "memory");
}

GW_DEVICE void tma_store(u32 from, const RaggedMap& map, int col, int row, int end) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(from),
               "l"(&map), "r"(col), "r"(map.rows - end + row), "r"(end), "r"(map.rows)
               : "memory");
}

GW_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but the last Pending of this thread's groups have read their shared memory.
template <int Pending>
GW_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace gw::ptx
