/* The handlers of the custom call that stands for one phase in XLA's programs. They never enter Python on a GPU. */
#ifndef GW_FFI_H
#define GW_FFI_H

#include "launcher.h"
#include "xla.h"

enum { GW_FFI_MAX_PORTS = 1024, GW_FFI_HOST = -1 };

typedef struct {
  int64_t buffer; /* among the custom call's arguments, and then its results */
  int64_t offset; /* in bytes */
  int64_t batch_stride, row_stride, col_stride;
} gw_ffi_port;

/* All of a call but its addresses, since XLA's shapes are fixed. jax/ffi.py builds it, and keeps it alive. The last
 * result is the workspace. */
typedef struct gw_ffi_call {
  const struct gw_ffi_call* next;
  int64_t key;    /* the custom call's one attribute */
  int64_t device; /* a GPU's ordinal, or GW_FFI_HOST */
  const gw_driver* driver;
  const gw_recipe* recipe;
  int (*launch)(const gw_driver*, const gw_recipe*, const gw_call*); /* in place of gw_launch, or NULL */
  void (*describe)(int status, char* text, int64_t capacity);
  const gw_ffi_port* ports; /* port_count of them for each launch */
  int64_t port_count, launch_count, rows, batches;
} gw_ffi_call;

/* One thread at a time may add a call, while any others run handlers. */
void gw_ffi_add(gw_ffi_call* call);

void* gw_ffi_on_gpu(const xla_frame* frame);
void* gw_ffi_on_host(const xla_frame* frame);

#endif
