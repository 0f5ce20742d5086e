/* The few pieces of XLA's foreign function interface that the launcher uses, so that it builds without JAX. */
#ifndef GW_XLA_H
#define GW_XLA_H

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR = 0, XLA_MINOR = 3, XLA_METADATA_EXTENSION = 1, XLA_INTERNAL_ERROR = 13 };

/* Each struct starts with its own size, and a list of extensions. */
#define XLA_HEADER    \
  size_t struct_size; \
  void* extensions

typedef struct { /* XLA_FFI_Api_Version */
  XLA_HEADER;
  int major, minor;
} xla_version;

typedef struct { /* the start of XLA_FFI_Metadata */
  size_t struct_size;
  xla_version version;
  uint32_t traits;
} xla_metadata;

typedef struct { /* XLA_FFI_Metadata_Extension */
  size_t struct_size;
  int type;
  void* next;
  xla_metadata* metadata;
} xla_extension;

typedef struct { /* XLA_FFI_Error_Create_Args */
  XLA_HEADER;
  const char* message;
  int code;
} xla_new_error;

typedef struct { /* XLA_FFI_Stream_Get_Args */
  XLA_HEADER;
  void *context, *stream;
} xla_stream_query;

typedef struct { /* XLA_FFI_DeviceOrdinal_Get_Args */
  XLA_HEADER;
  void* context;
  int32_t ordinal;
} xla_ordinal_query;

typedef struct { /* the start of XLA_FFI_Api. Its functions return an error, or NULL */
  XLA_HEADER;
  xla_version version;
  const void* internal;
  void* (*create_error)(xla_new_error*);
  void* unused[3];
  void* (*get_stream)(xla_stream_query*);
  void* more_unused[12];
  void* (*get_ordinal)(xla_ordinal_query*);
} xla_api;

typedef struct { /* XLA_FFI_Buffer */
  XLA_HEADER;
  int dtype;
  char* data;
  int64_t rank;
  const int64_t* sizes;
} xla_buffer;

typedef struct { /* XLA_FFI_Args and XLA_FFI_Rets */
  XLA_HEADER;
  int64_t count;
  void* types;
  const xla_buffer* const* buffers;
} xla_buffers;

typedef struct { /* XLA_FFI_Scalar */
  int dtype;
  const void* value;
} xla_scalar;

typedef struct { /* XLA_FFI_Attrs, of which all are scalars */
  XLA_HEADER;
  int64_t count;
  void *types, *names;
  const xla_scalar* const* values;
} xla_attributes;

typedef struct { /* the start of XLA_FFI_CallFrame */
  XLA_HEADER;
  const xla_api* api;
  void* context;
  int stage;
  xla_buffers arguments, results;
  xla_attributes attributes;
} xla_frame;

#endif
