/* Executes a launch recipe: picks the variant, fills each kernel's parameters and launches it.
 * It keeps no state and allocates nothing, so it is safe in any thread and during graph capture. */
#ifndef GW_LAUNCHER_H
#define GW_LAUNCHER_H

#include "driver.h"

enum { GW_FIELD_TENSOR_MAP, GW_FIELD_TENSOR, GW_FIELD_SIZE, GW_FIELD_SCALAR };
enum { GW_RUN_TIME_ROWS = -1, GW_MAX_PARAMETER_BYTES = 32764, GW_MAX_PORTS = 1024 };

/* A positive status is the driver's own CUresult. */
enum { GW_SUCCESS = 0, GW_NO_VARIANT = -1, GW_TOO_LARGE = -2 };

typedef struct {
  void* data;
  int64_t batch_stride, row_stride, col_stride; /* in elements */
} gw_tensor;

typedef union {
  gw_tensor tensor;
  float scalar;
} gw_port;

/* One member of a kernel's parameter struct. */
typedef struct {
  int32_t kind, offset, port;
  int32_t element_bytes, rows, cols, transposed, box_inner, box_outer; /* for a tensor map */
} gw_field;

typedef struct {
  void* function;
  const gw_field* fields;
  int32_t field_count, threads, shared_bytes, dependent;
  int32_t tile_rows, max_blocks, share; /* see count_blocks */
} gw_kernel;

/* The kernels for one range of sizes, in launch order. */
typedef struct {
  int64_t min_rows, max_rows, min_batches, max_batches;
  const gw_kernel* kernels;
  int32_t kernel_count;
} gw_variant;

typedef struct {
  const gw_variant* variants;
  int32_t variant_count;
} gw_recipe;

typedef struct {
  const gw_port* ports;
  int64_t rows, batches;
  void* stream;
} gw_call;

int gw_launch(const gw_driver* driver, const gw_recipe* recipe, const gw_call* call);

#endif
