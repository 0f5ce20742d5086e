/* The few pieces of DLPack's ABI, version 1, that the binding uses. */
#ifndef GW_DLPACK_H
#define GW_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR = 1, DL_CPU = 1, DL_CUDA = 2, DL_PINNED = 3, DL_READ_ONLY = 1 };

typedef struct { /* DLTensor */
  char* data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

typedef struct { /* DLManagedTensorVersioned */
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  dl_tensor tensor;
} dl_versioned;

typedef struct { /* DLPackExchangeAPI. Its functions return 0, or set a Python error. */
  uint32_t major, minor;
  void *older, *allocate, *export_managed, *import_managed;
  int (*describe)(void* object, dl_tensor* tensor); /* may be NULL */
  int (*current_stream)(int device_type, int32_t device_id, void** stream);
} dl_exchange;

#endif
