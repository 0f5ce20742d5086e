/* A route holds all that Python has learnt about one kind of call, for any addresses and run-time sizes.
 * runtime/route.py builds these structs, and keeps alive what they point to. */
#ifndef GW_DISPATCH_H
#define GW_DISPATCH_H

#include "guards.h" /* first, as it includes Python.h */

#include <stdbool.h>

#include "dlpack.h"
#include "launcher.h"

enum { GW_MAX_SLOTS = 1024, GW_MAX_VARIABLES = 8, GW_MAX_RANK = 64, GW_HOST = -1 };
enum { GW_ANY_SIZE = -1, GW_TWO_OR_MORE = -2 };
enum { GW_CONSTANT, GW_NUMBER, GW_ARRAY, GW_BRANCH }; /* a branch is a list, a tuple or a dict */

/* `factor`, times each run-time size whose bit is set. */
typedef struct {
  int64_t factor, variables;
} gw_term;

/* How C reads a PyTorch tensor: DLPack's exchange API, and PyTorch's own functions for what DLPack leaves out. A
 * handle is the address of an at::Tensor, which is one pointer, to its implementation. */
typedef struct {
  const dl_exchange* exchange;
  int64_t handle_offset; /* in the Python object */
  bool (*requires_grad)(const void* implementation);
  bool (*is_negated)(const void* handle); /* a view whose sign is not in its memory */
  int32_t (*storage_bytes)(const void* handle, int64_t* bytes);
  int32_t (*storage_offset)(const void* handle, int64_t* elements);
  void* const* (*version_counter)(const void* handle); /* it points to NULL for an inference tensor */
  void (*bump_version)(const void* handle);            /* it throws for one */
  PyObject* grad_mode;                                 /* -> whether a tensor that requires a gradient needs autograd */
} gw_tensor_reader;

/* What one argument or output must be. */
typedef struct {
  PyObject *keyword, *fallback; /* an argument that has no position is given by name, or else is this default */
  PyObject* type;
  PyObject* expected;             /* a constant's or a pinned number's value, an array's DType, or a dict's keys */
  PyObject* read;                 /* value -> Array */
  const gw_tensor_reader* reader; /* in place of `read`, for PyTorch */
  PyObject* allocate;             /* (lead, *shape) -> a new output, or NULL if it must be given */
  PyObject* before_write;         /* called with the output, if it is given */
  const gw_term* axes;            /* the sizes, then the strides */
  int64_t parent;                 /* the slot of the branch that `position` counts in, or -1 for the call itself */
  int64_t position, kind, rank, type_code, type_bits, device; /* a branch's rank is its length */
  int64_t misalignment;                                       /* its address modulo 16 */
  int64_t alias;          /* the slot of an output that may lie exactly on this argument, or -1 */
  int64_t largest;        /* if not 0, a number's greatest magnitude */
  int64_t wants_gradient; /* in a route that trains: whether the array requires one */
} gw_slot;

/* Where one of the kernels' ports lies. */
typedef struct {
  int64_t slot;
  gw_term offset; /* in bytes */
  gw_term batch_stride, row_stride, col_stride;
} gw_binding;

typedef struct {
  const gw_slot* slots; /* the arguments, then the outputs */
  const gw_binding* ports;
  const int64_t* shifts; /* for each launch, further bytes for each port */
  const gw_driver* driver;
  const gw_recipe* const* recipe; /* Python replaces it when it adds a variant */
  PyObject* guards;               /* a tuple */
  /* Calls into Python. `lead` is the first array. All but the first three may be NULL. */
  PyObject* stream;    /* lead -> its stream */
  PyObject* workspace; /* (lead, bytes) -> (an address, its owner) */
  PyObject* fail;      /* (status, rows, batches), and raises */
  PyObject* launch;    /* (driver, recipe, call) -> a status, around gw_launch */
  PyObject* finish;    /* lead, after the launches */
  /* (arguments, outputs or None) -> the results. With it, a route only selects a trace: its phases have their own
   * routes, which check the rest. Its slots have no strides, and a size may be GW_ANY_SIZE or GW_TWO_OR_MORE. */
  PyObject* phases;
  PyObject* nest; /* the outputs -> the results, where those are more than a plain tuple; or NULL */
  gw_term rows, batches;
  int64_t positional_count, keyword_count, argument_count, output_count, port_count, launch_count, lead, returns_tuple;
  int64_t trains;                  /* `phases` leads to the library's autograd, which the guards say is on */
  int64_t units[GW_MAX_VARIABLES]; /* if not 0, the greatest power of two up to 16 that divides that size */
} gw_route;

typedef struct {
  PyObject *args, *kwargs;  /* a tuple, and a dict or NULL */
  PyObject* out;            /* or NULL */
  Py_ssize_t keyword_count; /* besides `out` */
  int is_checked;           /* Python has checked the guards, and `out` */
} gw_request;

/* Takes the first route that serves the request, and returns its results. Returns None if none does.
 * Each route is a tuple: the address of a gw_route, and whatever keeps that alive. */
PyObject* gw_dispatch(PyObject* routes, const gw_request* request);

#endif
