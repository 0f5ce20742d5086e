// Plain types that the kernels, the launcher and the emulator agree on.
#pragma once

#ifdef __CUDACC__
#define GW_DEVICE __device__ __forceinline__
#else  // the emulator
#define GW_DEVICE inline
#endif

namespace gw {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Element types only hold bits. All arithmetic is on floats.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};
struct tf32 {  // an fp32 operand that is rounded to its leading 11 bits on its way to the tensor cores
  static constexpr u32 kept = 0xFFFFE000;
  u32 bits;
};
struct e8m0 {  // a power of two
  u8 bits;
};
struct mask {  // eight elements of 0 or 1, the first in the lowest bit
  u8 bits;
};
struct boolean {
  u8 bits;
};
struct int32 {
  int bits;
};
struct int64 {
  i64 bits;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <class T>
constexpr bool is_16_bit = same<T, f16> || same<T, bf16>;
template <class T>
constexpr bool is_fp8 = same<T, e4m3> || same<T, e5m2>;
template <class T>
constexpr bool is_32_bit = same<T, float> || same<T, tf32>;

// The pairs of types that tensor cores multiply, as target/instructions.py lists them.
template <class A, class B>
constexpr bool has_mma = ((is_16_bit<A> || same<A, tf32>) && same<A, B>) || (is_fp8<A> && is_fp8<B>);

template <bool First, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};

// N values that one instruction loads or stores.
template <class T, int N>
struct alignas(N * sizeof(T)) Vector {
  T at[N];
};

// So many bytes, to be moved by one instruction. The compiler would move a Vector of 16-bit types an element at a time.
template <int Bytes>
using Packet =
    typename Choose<(Bytes >= 4), Vector<u32, (Bytes + 3) / 4>, typename Choose<Bytes == 2, u16, u8>::Type>::Type;

// A batch of matrices in global memory. Strides count elements, and are 0 along an axis that broadcasts.
template <class T>
struct Tensor {
  T* data;
  i64 batch_stride, row_stride, col_stride;

  GW_DEVICE T* address(int batch, int row, int col) const {
    return data + batch * batch_stride + row * row_stride + col * col_stride;
  }

  GW_DEVICE Tensor from_column(int col) const { return {address(0, 0, col), batch_stride, row_stride, col_stride}; }
};

// The same, as the driver encodes it for TMA.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// TMA clips only at a tensor's edge, but a group of rows ends anywhere. This map takes that end in the place of the
// batch. Its rows' axis has `rows` entries, and is entered at rows - end + row, which is inside only before the end.
// Two more axes bring the address back: one by `end` rows, and one by 2^64 bytes less `rows` rows.
struct RaggedMap : TensorMap {
  static constexpr int rows = 1 << 30;
};

// The run-time sizes of a call.
struct Size {
  int rows, batches;
};

}  // namespace gw
