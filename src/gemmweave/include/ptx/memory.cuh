// Loads, stores and cp.async. Shared memory is addressed by 32-bit offsets.
#pragma once

namespace gw::ptx {

GW_DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 shared[];
  return __cvta_generic_to_shared(shared);
}

template <class T>
GW_DEVICE T load_global(const T* from) {
  return *from;
}

template <class T>
GW_DEVICE void store_global(T* to, T value) {
  *to = value;
}

GW_DEVICE void prefetch_global(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
GW_DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// What another block wrote during this kernel, so never from L1.
GW_DEVICE Vector<float, 4> load_published(const Vector<float, 4>* from) {
  Vector<float, 4> v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
               : "l"(from)
               : "memory");
  return v;
}

GW_DEVICE void fence_block() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }
GW_DEVICE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Nothing waits for it. One thread's additions to one address keep their order.
GW_DEVICE void add_global(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

// From sm_90 on.
GW_DEVICE void add_global(Vector<float, 4>* to, Vector<float, 4> v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v.at[0]), "f"(v.at[1]), "f"(v.at[2]),
               "f"(v.at[3])
               : "memory");
}

// Each returns the word's previous value.
GW_DEVICE u64 atomic_add(u64* word, u64 value) { return atomicAdd(word, value); }
GW_DEVICE u64 atomic_max(u64* word, u64 value) { return atomicMax(word, value); }
GW_DEVICE u64 atomic_exchange(u64* word, u64 value) { return atomicExch(word, value); }
GW_DEVICE u64 atomic_compare_exchange(u64* word, u64 expected, u64 value) { return atomicCAS(word, expected, value); }

template <class T>
GW_DEVICE T load_shared(u32 from) {
  return *static_cast<const T*>(__cvta_shared_to_generic(from));
}

template <class T>
GW_DEVICE void store_shared(u32 to, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(to)) = value;
}

#define GW_LDMATRIX(form)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                         \
               : "r"(row)                                                               \
               : "memory")
#define GW_STMATRIX(form)                                                                                      \
  asm volatile("stmatrix.sync.aligned.m8n8." form ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r[0]), \
               "r"(r[1]), "r"(r[2]), "r"(r[3])                                                                 \
               : "memory")

// Says that these bytes may be read, though they hold anything. Only the emulator needs to know.
GW_DEVICE void leave_undefined(u32, int) {}

// Four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transpose>
GW_DEVICE void load_matrices(u32* r, u32 row) {
  if constexpr (Transpose) GW_LDMATRIX("x4.trans");
  if constexpr (!Transpose) GW_LDMATRIX("x4");
}

template <bool Transpose>
GW_DEVICE void store_matrices(u32 row, const u32* r) {
  if constexpr (Transpose) GW_STMATRIX("x4.trans");
  if constexpr (!Transpose) GW_STMATRIX("x4");
}

#undef GW_LDMATRIX
#undef GW_STMATRIX

// Starts a copy, or if not `inside`, a fill with zeros that reads nothing.
template <int Bytes>
GW_DEVICE void copy_async(u32 to, const void* from, bool inside) {
  const int valid = inside ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(valid), "n"(Bytes)
                 : "memory");
  }
}

GW_DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but the last Pending of this thread's groups have landed.
template <int Pending>
GW_DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Arrives at the barrier when this thread's copies so far have landed.
GW_DEVICE void copy_async_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace gw::ptx
