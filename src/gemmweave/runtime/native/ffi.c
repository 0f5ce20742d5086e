#include "ffi.h"

#include <stdatomic.h>

static const gw_ffi_call* _Atomic calls; /* the newest first */

void gw_ffi_add(gw_ffi_call* call) {
  call->next = atomic_load(&calls);
  atomic_store(&calls, call);
}

static void* fail(const xla_frame* frame, const char* message) {
  xla_new_error error = {sizeof error, NULL, message, XLA_INTERNAL_ERROR};
  return frame->api->create_error(&error);
}

/* XLA first asks a handler for its version, and drops old ones after a year. Minor versions only add fields, so this
 * one serves any that is later than its own. */
static int answers_for_metadata(const xla_frame* frame) {
  const xla_extension* extension = frame->extensions;
  if (!extension || extension->type != XLA_METADATA_EXTENSION) return 0;
  const xla_version* theirs = frame->api ? &frame->api->version : NULL;
  const int is_later = theirs && theirs->major == XLA_MAJOR && theirs->minor > XLA_MINOR;
  const xla_version version = {sizeof version, NULL, XLA_MAJOR, is_later ? theirs->minor : XLA_MINOR};
  extension->metadata->version = version;
  extension->metadata->traits = 0;
  return 1;
}

static char* address_of(const xla_frame* frame, int64_t buffer) {
  const int64_t result = buffer - frame->arguments.count;
  return (result < 0 ? frame->arguments.buffers[buffer] : frame->results.buffers[result])->data;
}

static void* launch(const xla_frame* frame, int64_t device, void* stream) {
  const int64_t key = *(const int64_t*)frame->attributes.values[0]->value;
  const gw_ffi_call* call = atomic_load(&calls);
  while (call && (call->key != key || call->device != device)) call = call->next;
  if (!call) return fail(frame, "gemmweave has no kernels for this call; lower its function in this process");

  gw_port ports[GW_FFI_MAX_PORTS];
  const xla_buffer* workspace = frame->results.buffers[frame->results.count - 1];
  const gw_call sizes = {ports, call->rows, call->batches, stream, workspace->data, workspace->sizes[0], 0, 0};
  const gw_ffi_port* port = call->ports;
  for (int64_t i = 0; i < call->launch_count; ++i) {
    for (int64_t j = 0; j < call->port_count; ++j, ++port) {
      char* const data = address_of(frame, port->buffer) + port->offset;
      ports[j].tensor = (gw_tensor){data, port->batch_stride, port->row_stride, port->col_stride};
    }
    const int status = (call->launch ? call->launch : gw_launch)(call->driver, call->recipe, &sizes);
    if (status != GW_SUCCESS) {
      char text[1024] = "";
      call->describe(status, text, sizeof text);
      return fail(frame, text);
    }
  }
  return NULL;
}

void* gw_ffi_on_gpu(const xla_frame* frame) {
  if (answers_for_metadata(frame)) return NULL;
  xla_stream_query stream = {sizeof stream, NULL, frame->context, NULL};
  xla_ordinal_query device = {sizeof device, NULL, frame->context, 0};
  void* error = frame->api->get_stream(&stream);
  if (!error) error = frame->api->get_ordinal(&device);
  return error ? error : launch(frame, device.ordinal, stream.stream);
}

void* gw_ffi_on_host(const xla_frame* frame) {
  return answers_for_metadata(frame) ? NULL : launch(frame, GW_FFI_HOST, NULL);
}
