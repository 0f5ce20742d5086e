#include "launcher.h"

#include <stddef.h>
#include <string.h>

/* Kernels count rows and tiles in 32 bits, and look a few tiles ahead. */
#define MAX_ROWS (INT32_MAX - 1023)
#define MAX_TILES (INT32_MAX / 2)

/* The part of a call that the kernels are launched for. Mostly that is all of it. */
typedef struct {
  gw_call call; /* with the round's own rows and batches */
  int64_t first_row, first_batch;
  int64_t most_rows, most_batches; /* of any round. They place the scratch regions, some of which outlast a round */
} gw_round;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t ceil_div(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

static int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, 128) * 128; }

static int64_t batch_bytes(const gw_scratch* region, int64_t rows) {
  return region->unit_bytes * smaller(ceil_div(rows, region->unit_rows), region->most_units);
}

static int64_t rows_at_once(const gw_variant* variant, int64_t rows) {
  return variant->round_rows ? smaller(rows, variant->round_rows) : rows;
}

static int64_t batches_at_once(const gw_variant* variant, int64_t rows, int64_t batches) {
  return variant->round_rows ? smaller(batches, variant->round_rows / rows_at_once(variant, rows)) : batches;
}

/* Where region `index` starts. The one after the last gives the workspace's size. */
static int64_t scratch_offset(const gw_variant* variant, int index, int64_t rows, int64_t batches) {
  int64_t offset = whole_lines(variant->intermediate_bytes * rows * batches), end = offset, restart = -1;
  for (int i = 0; i < variant->scratch_count; ++i) {
    const gw_scratch* region = &variant->scratch[i];
    if (region->restarts && restart < 0) restart = offset;
    if (region->restarts) offset = restart;
    if (i == index) return offset;
    offset += whole_lines(region->fixed_bytes + batch_bytes(region, rows) * batches);
    if (offset > end) end = offset;
  }
  return end;
}

static char* find_scratch(const gw_variant* variant, const gw_field* field, const gw_round* round) {
  return (char*)round->call.workspace + scratch_offset(variant, field->port, round->most_rows, round->most_batches);
}

static gw_tensor find_tensor(const gw_variant* variant, const gw_field* field, const gw_round* round) {
  const gw_call* call = &round->call;
  if (!field->pitch) {
    gw_tensor given = call->ports[field->port].tensor;
    const int64_t row = field->rows == GW_RUN_TIME ? round->first_row : 0;
    given.data =
        (char*)given.data + (round->first_batch * given.batch_stride + row * given.row_stride) * field->element_bytes;
    return given;
  }
  const int64_t pitch = field->pitch / field->element_bytes;
  if (field->in_scratch) {
    char* const region = find_scratch(variant, field, round);
    const int64_t batch = batch_bytes(&variant->scratch[field->port], call->rows) / field->element_bytes;
    const gw_tensor copy = {region, field->groups ? field->rows * pitch : batch, pitch, 1};
    return copy;
  }
  char* const data = (char*)call->workspace + field->port * call->rows * call->batches;
  const gw_tensor intermediate = {data, call->rows * pitch, pitch, 1};
  return intermediate;
}

static int32_t find_cols(const gw_field* field, const gw_call* call) {
  return field->cols == GW_RUN_TIME ? call->depth : field->cols;
}

/* Drivers up to CUDA 13.1 can set a bit in a tensor map that is safe only for tensors of 128 KB or more: with it,
 * Blackwell may fault on a small tensor that is not dense. NVIDIA's workaround is to clear it. Hopper ignores it. */
static void mend_map(const gw_driver* driver, uint64_t tensor_bytes, void* map) {
  if (driver->version > 13010 || tensor_bytes >= 128 * 1024) return;
  uint64_t words[2];
  memcpy(words, map, sizeof words);
  words[1] &= ~(UINT64_C(1) << 21);
  memcpy(map, words, sizeof words);
}

static int encode_map(const gw_driver* driver, const gw_field* field, const gw_call* call, gw_tensor tensor,
                      void* map) {
  enum { UINT8 = 0, UINT16 = 1, UINT32 = 2, TFLOAT32 = 11, PROMOTE_256_BYTES = 3, RAGGED_ROWS = 1 << 30 };
  const int bytes = field->element_bytes, line = field->box_inner * bytes;
  const uint64_t rows = field->rows == GW_RUN_TIME ? call->rows : field->rows, cols = find_cols(field, call);
  const int64_t pitch = field->transposed ? tensor.col_stride : tensor.row_stride;
  const uint64_t batches = field->groups ? field->groups : call->batches;
  uint64_t sizes[4] = {field->transposed ? rows : cols, field->transposed ? cols : rows, batches};
  uint64_t strides[3] = {(uint64_t)pitch * bytes, (uint64_t)tensor.batch_stride * bytes};
  if (field->ragged) { /* see RaggedMap in types.cuh */
    if (rows > RAGGED_ROWS) return GW_TOO_LARGE;
    sizes[1] = RAGGED_ROWS, sizes[2] = rows + 1, sizes[3] = RAGGED_ROWS + 1;
    strides[1] = strides[0], strides[2] = (UINT64_C(1) << 34) - strides[0];
  }
  const uint32_t box[4] = {(uint32_t)field->box_inner, (uint32_t)field->box_outer, 1, 1}, steps[4] = {1, 1, 1, 1};
  const int type = field->rounds ? TFLOAT32 : bytes == 1 ? UINT8 : bytes == 2 ? UINT16 : UINT32;
  const int swizzle = line == 32 ? 1 : line == 64 ? 2 : 3;
  const int status = driver->encode_tensor_map(map, type, field->ragged ? 4 : 3, tensor.data, sizes, strides, box,
                                               steps, 0, swizzle, PROMOTE_256_BYTES, 0);
  mend_map(driver, sizes[0] * bytes + (sizes[1] - 1) * strides[0] + (sizes[2] - 1) * strides[1], map);
  return status;
}

static int fill_field(const gw_driver* driver, const gw_variant* variant, const gw_field* field, const gw_round* round,
                      char* to) {
  const gw_call* call = &round->call;
  const int32_t size[2] = {(int32_t)call->rows, (int32_t)call->batches}, depth = find_cols(field, call);
  switch (field->kind) {
    case GW_FIELD_TENSOR_MAP:
      return encode_map(driver, field, call, find_tensor(variant, field, round), to);
    case GW_FIELD_TENSOR: {
      const gw_tensor given = find_tensor(variant, field, round);
      const gw_tensor swapped = {given.data, given.batch_stride, given.col_stride, given.row_stride};
      memcpy(to, field->transposed ? &swapped : &given, sizeof given);
      break;
    }
    case GW_FIELD_SCRATCH: {
      const char* region = find_scratch(variant, field, round);
      memcpy(to, &region, sizeof region);
      break;
    }
    case GW_FIELD_SIZE:
      memcpy(to, size, sizeof size);
      break;
    case GW_FIELD_SCALAR:
      memcpy(to, &call->ports[field->port].scalar, sizeof(float));
      break;
    case GW_FIELD_DEPTH:
      memcpy(to, &depth, sizeof depth);
      break;
    case GW_FIELD_CONTINUES: {
      const int32_t continues = round->first_row || round->first_batch;
      memcpy(to, &continues, sizeof continues);
      break;
    }
  }
  return GW_SUCCESS;
}

/* One block a tile, up to max_blocks. With a share, as many whole waves as leave each block that many tiles. */
static uint32_t count_blocks(const gw_recipe* recipe, const gw_variant* variant, const gw_kernel* kernel,
                             const gw_call* call, int64_t tiles) {
  int64_t most = kernel->max_blocks;
  /* Scratch memory may have been sized for max_blocks, so then a larger card gets no more. */
  if (recipe->sms && !kernel->is_exact && (call->sms < recipe->sms || !variant->scratch_count)) {
    const int64_t clusters = most * call->sms / recipe->sms / kernel->cluster;
    most = (clusters > 1 ? clusters : 1) * kernel->cluster;
  }
  if (tiles <= most) return (uint32_t)tiles;
  const int64_t waves = kernel->share ? tiles / kernel->share / most : 0;
  return (uint32_t)(most * (waves > 1 ? waves : 1));
}

static int launch_kernel(const gw_driver* driver, const gw_recipe* recipe, const gw_variant* variant,
                         const gw_kernel* kernel, const gw_round* round) {
  const gw_call* call = &round->call;
  const int64_t tiles = ceil_div(call->rows, kernel->tile_rows) * call->batches;
  if (tiles > MAX_TILES / kernel->tiles_across) return GW_TOO_LARGE;

  char storage[GW_MAX_PARAMETER_BYTES + 128];
  char* const parameters = storage + (-(uintptr_t)storage & 127); /* the driver wants tensor maps aligned */
  for (int i = 0; i < kernel->field_count; ++i) {
    const int status = fill_field(driver, variant, &kernel->fields[i], round, parameters + kernel->fields[i].offset);
    if (status != GW_SUCCESS) return status;
  }

  gw_launch_attribute attributes[2];
  const uint32_t blocks = count_blocks(recipe, variant, kernel, call, tiles * kernel->tiles_across);
  gw_launch_config config = {
      {blocks, 1, 1}, {(uint32_t)kernel->threads, 1, 1}, (uint32_t)kernel->shared_bytes, call->stream, attributes, 0};
  if (kernel->dependent) {
    const gw_launch_attribute dependent = {GW_ATTRIBUTE_DEPENDENT_LAUNCH, 0, {{1}}};
    attributes[config.attribute_count++] = dependent;
  }
  if (kernel->cluster > 1) {
    const gw_launch_attribute cluster = {GW_ATTRIBUTE_CLUSTER, 0, {{(uint32_t)kernel->cluster, 1, 1}}};
    attributes[config.attribute_count++] = cluster;
  }
  void* arguments[1] = {parameters};
  return driver->launch_kernel(&config, kernel->function, arguments, NULL);
}

static int launch_rounds(const gw_driver* driver, const gw_recipe* recipe, const gw_variant* variant,
                         const gw_call* call) {
  const int64_t rows = rows_at_once(variant, call->rows), batches = batches_at_once(variant, call->rows, call->batches);
  gw_round round = {*call, 0, 0, rows, batches};
  for (; round.first_batch < call->batches; round.first_batch += batches) {
    round.call.batches = smaller(batches, call->batches - round.first_batch);
    for (round.first_row = 0; round.first_row < call->rows; round.first_row += rows) {
      round.call.rows = smaller(rows, call->rows - round.first_row);
      for (int i = 0; i < variant->kernel_count; ++i) {
        const int status = launch_kernel(driver, recipe, variant, &variant->kernels[i], &round);
        if (status != GW_SUCCESS) return status;
      }
    }
  }
  return GW_SUCCESS;
}

static const gw_variant* find_variant(const gw_recipe* recipe, int64_t rows, int64_t batches) {
  for (int i = 0; i < recipe->variant_count; ++i) {
    const gw_variant* variant = &recipe->variants[i];
    if (variant->min_rows <= rows && rows <= variant->max_rows && variant->min_batches <= batches &&
        batches <= variant->max_batches) {
      return variant;
    }
  }
  return NULL;
}

int64_t gw_workspace_bytes(const gw_recipe* recipe, int64_t rows, int64_t batches) {
  if (rows == 0 || batches == 0) return 0;
  if (rows > MAX_ROWS || batches > MAX_TILES) return GW_TOO_LARGE;
  const gw_variant* variant = find_variant(recipe, rows, batches);
  if (!variant) return GW_NO_VARIANT;
  return scratch_offset(variant, variant->scratch_count, rows_at_once(variant, rows),
                        batches_at_once(variant, rows, batches));
}

/* Makes the kernels' context current in place of `current`. A default stream (the handles 0 to 2) belongs to whichever
 * context is current. So if that is another one on the same device, such as a green context, the change would move the
 * call to a stream that is not ordered with the caller's. */
static int enter_context(const gw_driver* driver, const void* current, const void* stream) {
  if (current && (uintptr_t)stream <= 2) {
    int device = 0;
    const int status = driver->get_device(&device);
    if (status != GW_SUCCESS) return status;
    if (device == driver->device) return GW_OTHER_CONTEXT;
  }
  return driver->push_context(driver->context);
}

int gw_launch(const gw_driver* driver, const gw_recipe* recipe, const gw_call* call) {
  if (call->rows == 0 || call->batches == 0) return GW_SUCCESS;
  const int64_t needed = gw_workspace_bytes(recipe, call->rows, call->batches);
  if (needed < 0) return (int)needed;
  if (needed > call->workspace_bytes) return GW_SMALL_WORKSPACE;
  const gw_variant* variant = find_variant(recipe, call->rows, call->batches);

  /* A new thread has no context, and the caller's may be another device's. Either is put back. */
  void* current = NULL;
  int status = driver->get_context(&current);
  const int foreign = current != driver->context;
  if (status == GW_SUCCESS && foreign) status = enter_context(driver, current, call->stream);
  if (status != GW_SUCCESS) return status;
  status = launch_rounds(driver, recipe, variant, call);
  if (foreign) driver->pop_context(&current);
  return status;
}
