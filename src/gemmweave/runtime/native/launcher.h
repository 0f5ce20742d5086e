/* Executes a launch recipe: picks the variant, fills each kernel's parameters and launches it.
 * It keeps no state and allocates nothing, so it is safe in any thread and during graph capture. */
#ifndef GW_LAUNCHER_H
#define GW_LAUNCHER_H

#include "driver.h"

/* An export includes launcher.c and makes this `static`, so that several link into one program. */
#ifndef GW_LINKAGE
#define GW_LINKAGE
#endif

enum {
  GW_FIELD_TENSOR_MAP,
  GW_FIELD_TENSOR,
  GW_FIELD_SCRATCH,
  GW_FIELD_SIZE,
  GW_FIELD_SCALAR,
  GW_FIELD_DEPTH,
  GW_FIELD_CONTINUES /* whether an earlier round has run */
};
enum { GW_RUN_TIME = -1, GW_MAX_PARAMETER_BYTES = 32764 };

/* A positive status is the driver's own CUresult. */
enum { GW_SUCCESS = 0, GW_NO_VARIANT = -1, GW_TOO_LARGE = -2, GW_SMALL_WORKSPACE = -3, GW_OTHER_CONTEXT = -4 };

typedef struct {
  void* data;
  int64_t batch_stride, row_stride, col_stride; /* in elements */
} gw_tensor;

typedef union {
  gw_tensor tensor;
  float scalar;
} gw_port;

/* One member of a kernel's parameter struct. With a pitch, in bytes, it describes an intermediate in the
 * workspace, and `port` counts the bytes a row of the intermediates before it. If it is also `in_scratch`, it is an
 * operand's aligned copy, and `port` is that scratch region. */
typedef struct {
  int32_t kind, offset, port, pitch, in_scratch, transposed, element_bytes;
  int32_t rows;                       /* a weight's or its gradient's, or else GW_RUN_TIME */
  int32_t cols, box_inner, box_outer; /* for a tensor map; a depth is in cols too. That may be GW_RUN_TIME */
  int32_t groups;                     /* if not 0, it has so many matrices of its own in place of the call's batches */
  int32_t ragged;                     /* a tensor map that clips at any row. See RaggedMap in types.cuh */
  int32_t rounds;                     /* a tensor map that rounds fp32 to TF32 as it loads */
} gw_field;

typedef struct {
  void* function;
  const gw_field* fields;
  int32_t field_count, threads, shared_bytes, dependent;
  int32_t tile_rows, tiles_across, max_blocks, share, cluster, is_exact; /* see count_blocks */
} gw_kernel;

/* A region of the workspace: fixed_bytes, and unit_bytes for each unit_rows of each batch, up to most_units. */
typedef struct {
  int64_t fixed_bytes, unit_bytes, unit_rows, most_units;
  int64_t restarts; /* set in each segment's first region. Those all start at one offset, so segments share memory */
} gw_scratch;

/* The kernels for one range of sizes, in launch order. */
typedef struct {
  int64_t min_rows, max_rows, min_batches, max_batches;
  const gw_kernel* kernels;
  const gw_scratch* scratch;
  int32_t kernel_count, scratch_count;
  int64_t intermediate_bytes; /* for each row of each batch; they come first in the workspace */
  int64_t round_rows;         /* if not 0: the kernels run in rounds of at most so many rows, counting all batches' */
} gw_variant;

typedef struct {
  const gw_variant* variants;
  int32_t variant_count;
  int32_t sms; /* that max_blocks was chosen for; 0 if those are the card's own */
} gw_recipe;

typedef struct {
  const gw_port* ports;
  int64_t rows, batches;
  void* stream;
  void* workspace; /* aligned to 16 bytes; it need not be cleared, and is free once the kernels have run */
  int64_t workspace_bytes;
  int32_t depth, sms; /* where the recipe asks for them: K, and the card's SMs */
} gw_call;

/* The workspace that a call of these sizes needs, or a negative status. */
GW_LINKAGE int64_t gw_workspace_bytes(const gw_recipe* recipe, int64_t rows, int64_t batches);

GW_LINKAGE int gw_launch(const gw_driver* driver, const gw_recipe* recipe, const gw_call* call);

#endif
