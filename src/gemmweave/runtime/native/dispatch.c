/* The hot path of a call: read the arrays, check them against a route, allocate and launch.
 * Whatever does not match goes back to Python, which explains it or learns a new route. */
#include "dispatch.h"

#include <stdlib.h>

/* What most functions here return. With FAILED a Python error is set, and with MISSED the next route is tried. */
enum { FAILED = -1, MISSED = 0, MATCHED = 1 };

/* What one argument or output turned out to be. */
typedef struct {
  /* The object, and what `read` made of it, which may be all that keeps the memory alive. Of a branch, a tuple of its
   * members, which no other thread can change. */
  PyObject *value, *array;
  char *data, *low, *high; /* its first element, and its span */
  float number;
} value_seen;

/* One call, while it is matched against one route. */
typedef struct {
  const gw_route* route;
  value_seen* seen;                       /* for each slot */
  int64_t sizes[GW_MAX_VARIABLES], bound; /* the run-time sizes, and a bit for each that is known by now */
  int without_gradients;                  /* grad mode is known to be off */
} attempt;

static int64_t evaluate(const attempt* call, gw_term term) {
  for (int i = 0; term.variables >> i; ++i) {
    if (term.variables >> i & 1) term.factor *= call->sizes[i];
  }
  return term.factor;
}

/* The truth of a call's result, or FAILED if the call raised. It consumes the reference. */
static int is_true(PyObject* flag) {
  const int truth = flag ? PyObject_IsTrue(flag) : FAILED;
  Py_XDECREF(flag);
  return truth;
}

static const void* handle_of(const gw_tensor_reader* reader, PyObject* value) {
  return (const char*)value + reader->handle_offset;
}

static int is_plain_tensor(attempt* call, const gw_slot* slot, PyObject* value) {
  const gw_tensor_reader* reader = slot->reader;
  const void* handle = handle_of(reader, value);
  if (reader->is_negated(handle)) return MISSED;
  if (call->route->trains) return reader->requires_grad(*(const void* const*)handle) == slot->wants_gradient;
  if (call->without_gradients || !reader->requires_grad(*(const void* const*)handle)) return MATCHED;
  const int grad_mode = is_true(PyObject_CallNoArgs(reader->grad_mode));
  return grad_mode == FAILED ? FAILED : (call->without_gradients = !grad_mode);
}

/* A tensor keeps its shape when its storage is freed or shrunk, as FSDP does to weights. */
static int fits_its_storage(const gw_slot* slot, PyObject* value, const value_seen* seen) {
  const void* handle = handle_of(slot->reader, value);
  int64_t bytes, offset;
  if (slot->reader->storage_bytes(handle, &bytes) || slot->reader->storage_offset(handle, &offset)) return MISSED;
  const int64_t start = offset * (slot->type_bits / 8);
  return (intptr_t)seen->data != start && start + (seen->high - seen->data) <= bytes;
}

static int read_by_exchange(attempt* call, const gw_slot* slot, PyObject* value, dl_tensor* tensor) {
  if (slot->reader->exchange->describe(value, tensor)) {
    PyErr_Clear(); /* Python's reader has the better message */
    return MISSED;
  }
  tensor->data += tensor->byte_offset;
  const int on_host = tensor->device_type == DL_CPU || tensor->device_type == DL_PINNED;
  const int on_its_gpu = tensor->device_type == DL_CUDA && tensor->device_id == slot->device;
  if (slot->device == GW_HOST ? !on_host : !on_its_gpu) return MISSED;
  if (tensor->type_code != slot->type_code || tensor->type_bits * tensor->type_lanes != slot->type_bits) return MISSED;
  if (tensor->rank != slot->rank || (tensor->rank && !tensor->strides)) return MISSED;
  return is_plain_tensor(call, slot, value);
}

/* Reads an array by its library's `read`. `tensor` comes with room for its shape and strides. */
static int read_by_python(const gw_slot* slot, PyObject* value, value_seen* seen, dl_tensor* tensor) {
  enum { ADDRESS, SHAPE, STRIDES, DTYPE, DEVICE };
  if (slot->wants_gradient) return MISSED;                        /* only a reader can tell */
  if (seen->array && seen->value != value) Py_CLEAR(seen->array); /* an earlier route's default */
  seen->value = value;
  if (!seen->array && !(seen->array = PyObject_CallFunctionObjArgs(slot->read, value, NULL))) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return FAILED;
    PyErr_Clear(); /* Python reads it again, unless a tracer is to have the call */
    return MISSED;
  }
  PyObject *shape = PyTuple_GetItem(seen->array, SHAPE), *strides = PyTuple_GetItem(seen->array, STRIDES);
  if (PyTuple_GetItem(seen->array, DTYPE) != slot->expected || PyTuple_Size(shape) != slot->rank ||
      PyLong_AsLong(PyTuple_GetItem(seen->array, DEVICE)) != slot->device) {
    return PyErr_Occurred() ? FAILED : MISSED;
  }
  tensor->data = PyLong_AsVoidPtr(PyTuple_GetItem(seen->array, ADDRESS));
  for (int axis = 0; axis < slot->rank; ++axis) {
    tensor->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
    tensor->strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis));
  }
  return PyErr_Occurred() ? FAILED : MATCHED;
}

/* The first axis that has a run-time size gives it its value. Later ones must agree with that. */
static int match_size(attempt* call, gw_term term, int64_t size) {
  if (!(term.variables & ~call->bound)) return size == evaluate(call, term);
  const int variable = __builtin_ctzll(term.variables);
  const int64_t unit = call->route->units[variable];
  call->sizes[variable] = size, call->bound |= term.variables;
  return size > 0 && (!unit || ((size | 16) & -(size | 16)) == unit); /* the lowest set bit is gcd(size, 16) */
}

/* Whether two elements may lie in one place, by the rule of overlaps_itself in aliasing.py. */
static int overlaps_itself(const dl_tensor* tensor, int rank) {
  for (int axis = 0; axis < rank; ++axis) {
    int64_t reach = 0;
    for (int other = 0; other < rank; ++other) {
      const int64_t step = llabs(tensor->strides[other]);
      if (other != axis && step <= llabs(tensor->strides[axis])) reach += step * (tensor->shape[other] - 1);
    }
    if (tensor->shape[axis] > 1 && llabs(tensor->strides[axis]) <= reach) return 1;
  }
  return 0;
}

static int match_array(attempt* call, const gw_slot* slot, PyObject* value, value_seen* seen) {
  int64_t shape[GW_MAX_RANK], strides[GW_MAX_RANK];
  dl_tensor tensor = {.shape = shape, .strides = strides};
  const int read =
      slot->reader ? read_by_exchange(call, slot, value, &tensor) : read_by_python(slot, value, seen, &tensor);
  if (read != MATCHED) return read;
  if (call->route->phases) {
    for (int axis = 0; axis < slot->rank; ++axis) {
      const int64_t wanted = slot->axes[axis].factor, size = tensor.shape[axis];
      if (wanted == GW_TWO_OR_MORE ? size < 2 : wanted != GW_ANY_SIZE && wanted != size) return MISSED;
    }
    return MATCHED;
  }
  int is_empty = 0;
  for (int axis = 0; axis < slot->rank; ++axis) {
    if (!match_size(call, slot->axes[axis], tensor.shape[axis])) return MISSED;
    is_empty |= tensor.shape[axis] == 0;
  }
  seen->data = seen->low = seen->high = tensor.data;
  if (is_empty) return MATCHED; /* nothing of it is touched */
  seen->high += slot->type_bits / 8;
  if ((int64_t)((uintptr_t)tensor.data % 16) != slot->misalignment) return MISSED;
  for (int axis = 0; axis < slot->rank; ++axis) {
    if (tensor.shape[axis] == 1) continue; /* its stride says nothing */
    if (tensor.strides[axis] != evaluate(call, slot->axes[slot->rank + axis])) return MISSED;
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * (slot->type_bits / 8);
    *(reach < 0 ? &seen->low : &seen->high) += reach;
  }
  if (slot->reader && !fits_its_storage(slot, value, seen)) return MISSED;
  return !slot->before_write || !overlaps_itself(&tensor, slot->rank);
}

/* The members of a list, a tuple or a dict as a tuple, or NULL if the call raised. It consumes the reference. */
static PyObject* as_tuple(PyObject* members) {
  PyObject* tuple = members ? PySequence_Tuple(members) : NULL;
  Py_XDECREF(members);
  return tuple;
}

static int match_branch(const gw_slot* slot, PyObject* value, value_seen* seen) {
  if (slot->expected) {
    PyObject* keys = as_tuple(PyMapping_Keys(value));
    const int same_keys = keys ? PyObject_RichCompareBool(keys, slot->expected, Py_EQ) : FAILED;
    Py_XDECREF(keys);
    if (same_keys != MATCHED) return same_keys;
  }
  Py_CLEAR(seen->array);
  seen->value = value;
  seen->array = as_tuple(slot->expected ? PyMapping_Values(value) : Py_NewRef(value));
  return seen->array ? PyTuple_Size(seen->array) == slot->rank : FAILED;
}

static int match_slot(attempt* call, int64_t index, PyObject* value) {
  const gw_slot* slot = &call->route->slots[index];
  value_seen* seen = &call->seen[index];
  if ((PyObject*)Py_TYPE(value) != slot->type) return MISSED;
  if (slot->kind == GW_ARRAY) return match_array(call, slot, value, seen);
  if (slot->kind == GW_BRANCH) return match_branch(slot, value, seen);
  const int as_expected = slot->expected ? PyObject_RichCompareBool(value, slot->expected, Py_EQ) : MATCHED;
  if (slot->kind == GW_CONSTANT || as_expected != MATCHED) return as_expected;
  seen->number = (float)PyFloat_AsDouble(value);
  if (slot->largest && (seen->number > slot->largest || -seen->number > slot->largest)) return MISSED;
  if (seen->number != -1 || !PyErr_Occurred()) return MATCHED;
  PyErr_Clear();
  return MISSED;
}

/* The slot's argument as a borrowed reference, or NULL if its keyword is missing. */
static PyObject* find_argument(const attempt* call, int64_t index, const gw_request* request) {
  const gw_slot* slot = &call->route->slots[index];
  if (slot->parent >= 0) return PyTuple_GetItem(call->seen[slot->parent].array, slot->position);
  if (slot->position >= 0) return PyTuple_GetItem(request->args, slot->position);
  return slot->keyword ? PyDict_GetItem(request->kwargs, slot->keyword) : slot->fallback;
}

static int match_arguments(attempt* call, const gw_request* request) {
  const gw_route* route = call->route;
  int outcome =
      PyTuple_Size(request->args) == route->positional_count && request->keyword_count == route->keyword_count;
  for (int64_t i = 0; outcome == MATCHED && i < route->argument_count; ++i) {
    PyObject* value = find_argument(call, i, request);
    outcome = value ? match_slot(call, i, value) : MISSED;
  }
  return outcome;
}

static int match_outputs(attempt* call, PyObject* outputs) {
  int outcome = MATCHED;
  for (int64_t i = 0; outcome == MATCHED && i < call->route->output_count; ++i) {
    outcome = match_slot(call, call->route->argument_count + i, PyTuple_GetItem(outputs, i));
  }
  return outcome;
}

/* Whether an output's span meets another array's. Python can tell whether views of one buffer really do. */
static int outputs_may_overlap(const attempt* call) {
  const gw_route* route = call->route;
  for (int64_t out = route->argument_count; out < route->argument_count + route->output_count; ++out) {
    for (int64_t other = 0; other < out; ++other) {
      const value_seen *a = &call->seen[out], *b = &call->seen[other];
      const int in_place = route->slots[other].alias == out && a->data == b->data;
      if (route->slots[other].kind == GW_ARRAY && a->low < b->high && b->low < a->high && !in_place) return 1;
    }
  }
  return 0;
}

static PyObject* allocate_outputs(const attempt* call, PyObject* lead) {
  const gw_route* route = call->route;
  PyObject* outputs = PyTuple_New(route->output_count);
  for (int64_t i = 0; outputs && i < route->output_count; ++i) {
    const gw_slot* slot = &route->slots[route->argument_count + i];
    PyObject* args = PyTuple_New(1 + slot->rank);
    if (args) PyTuple_SetItem(args, 0, Py_NewRef(lead));
    for (int axis = 0; args && axis < slot->rank; ++axis) {
      PyTuple_SetItem(args, 1 + axis, PyLong_FromLongLong(evaluate(call, slot->axes[axis])));
    }
    PyObject* output = PyErr_Occurred() ? NULL : PyObject_Call(slot->allocate, args, NULL);
    Py_XDECREF(args);
    Py_CLEAR(call->seen[route->argument_count + i].array); /* an earlier route's output */
    if (output) PyTuple_SetItem(outputs, i, output);
    if (!output) Py_CLEAR(outputs);
  }
  return outputs;
}

static int find_stream(const gw_route* route, PyObject* lead, void** stream) {
  const gw_slot* slot = &route->slots[route->lead];
  if (slot->device == GW_HOST) return MATCHED;
  if (slot->reader) return slot->reader->exchange->current_stream(DL_CUDA, slot->device, stream) ? FAILED : MATCHED;
  PyObject* found = PyObject_CallFunctionObjArgs(route->stream, lead, NULL);
  if (found) *stream = PyLong_AsVoidPtr(found);
  Py_XDECREF(found);
  return PyErr_Occurred() ? FAILED : MATCHED;
}

static int fail(const gw_route* route, int status, const gw_call* sizes) {
  Py_XDECREF(PyObject_CallFunction(route->fail, "iLL", status, (long long)sizes->rows, (long long)sizes->batches));
  return FAILED;
}

static int launch_once(const attempt* call, const gw_recipe* recipe, gw_call launch, const int64_t* shifts) {
  const gw_route* route = call->route;
  gw_port ports[route->port_count];
  for (int64_t i = 0; i < route->port_count; ++i) {
    const gw_binding* port = &route->ports[i];
    if (route->slots[port->slot].kind == GW_NUMBER) {
      ports[i].scalar = call->seen[port->slot].number;
    } else {
      ports[i].tensor = (gw_tensor){call->seen[port->slot].data + evaluate(call, port->offset) + shifts[i],
                                    evaluate(call, port->batch_stride), evaluate(call, port->row_stride),
                                    evaluate(call, port->col_stride)};
    }
  }
  launch.ports = ports;
  int status;
  if (route->launch) {
    PyObject* returned = PyObject_CallFunction(route->launch, "nnn", route->driver, recipe, &launch);
    if (!returned) return FAILED;
    status = PyLong_AsLong(returned);
    Py_DECREF(returned);
  } else {
    PyThreadState* state = PyEval_SaveThread(); /* a full launch queue blocks */
    status = gw_launch(route->driver, recipe, &launch);
    PyEval_RestoreThread(state);
  }
  return status == GW_SUCCESS ? MATCHED : fail(route, status, &launch);
}

static int launch_all(const attempt* call, const gw_recipe* recipe, gw_call launch, PyObject* lead) {
  const gw_route* route = call->route;
  PyObject* workspace = NULL;
  if (launch.workspace_bytes > 0) {
    workspace = PyObject_CallFunction(route->workspace, "OL", lead, (long long)launch.workspace_bytes);
    if (!workspace) return FAILED;
    launch.workspace = PyLong_AsVoidPtr(PyTuple_GetItem(workspace, 0));
  }
  int outcome = find_stream(route, lead, &launch.stream);
  for (int64_t i = 0; outcome == MATCHED && i < route->launch_count; ++i) {
    outcome = launch_once(call, recipe, launch, route->shifts + i * route->port_count);
  }
  if (outcome == MATCHED && route->finish && is_true(PyObject_CallFunctionObjArgs(route->finish, lead, NULL)) < 0) {
    outcome = FAILED;
  }
  Py_XDECREF(workspace);
  return outcome;
}

/* Tells each given output's library of the write, which it may refuse. */
static int announce_writes(const gw_route* route, PyObject* outputs) {
  for (int64_t i = 0; i < route->output_count; ++i) {
    const gw_slot* slot = &route->slots[route->argument_count + i];
    PyObject* output = PyTuple_GetItem(outputs, i);
    if (slot->reader) {
      const void* handle = handle_of(slot->reader, output);
      if (*slot->reader->version_counter(handle)) slot->reader->bump_version(handle);
    } else if (is_true(PyObject_CallFunctionObjArgs(slot->before_write, output, NULL)) == FAILED) {
      return FAILED;
    }
  }
  return MATCHED;
}

/* Hands the flat arguments to a program's phases. They take the place of `*outputs`, which may be NULL. */
static int run_phases(const attempt* call, const gw_request* request, PyObject** outputs) {
  PyObject* arguments = PyTuple_New(call->route->argument_count);
  if (!arguments) return FAILED;
  for (int64_t i = 0; i < call->route->argument_count; ++i) {
    PyTuple_SetItem(arguments, i, Py_NewRef(find_argument(call, i, request)));
  }
  PyObject* given = *outputs;
  *outputs = PyObject_CallFunctionObjArgs(call->route->phases, arguments, given ? given : Py_None, NULL);
  Py_DECREF(arguments);
  Py_XDECREF(given);
  return *outputs ? MATCHED : FAILED;
}

/* Makes the call if the route serves it. `*outputs` is the tuple that was given, or NULL, in which case it is made. */
static int take_route(attempt* call, const gw_request* request, PyObject** outputs) {
  const gw_route* route = call->route;
  const int given = *outputs != NULL;
  if (!route->phases) {
    if (given && PyTuple_Size(*outputs) != route->output_count) return MISSED;
    if (!given && !route->slots[route->argument_count].allocate) return MISSED;
  }
  int outcome = match_arguments(call, request);
  if (outcome != MATCHED) return outcome;
  if (!request->is_checked && !gw_guards_hold(route->guards)) return MISSED;
  if (route->phases) return run_phases(call, request, outputs);

  const gw_recipe* recipe = *route->recipe;
  gw_call launch = {.rows = evaluate(call, route->rows), .batches = evaluate(call, route->batches)};
  launch.workspace_bytes = gw_workspace_bytes(recipe, launch.rows, launch.batches);
  if (launch.workspace_bytes == GW_NO_VARIANT) return MISSED;
  if (launch.workspace_bytes < 0) return fail(route, (int)launch.workspace_bytes, &launch);

  PyObject* lead = find_argument(call, route->lead, request);
  if (!given && !(*outputs = allocate_outputs(call, lead))) return FAILED;
  outcome = match_outputs(call, *outputs);
  if (outcome == MATCHED && given && !request->is_checked) {
    outcome = outputs_may_overlap(call) ? MISSED : announce_writes(route, *outputs);
  }
  return outcome == MATCHED ? launch_all(call, recipe, launch, lead) : outcome;
}

PyObject* gw_dispatch(PyObject* routes, const gw_request* request) {
  PyObject* const out = request->out;
  const int several = out && (PyTuple_Check(out) || PyList_Check(out));
  PyObject* given = !out ? NULL : several ? PySequence_Tuple(out) : PyTuple_Pack(1, out);
  if (out && !given) return NULL;

  value_seen seen[GW_MAX_SLOTS];
  Py_ssize_t cleared = 0;
  PyObject* results = NULL;
  int outcome = MISSED;
  for (Py_ssize_t i = 0; outcome == MISSED && i < PyTuple_Size(routes); ++i) {
    const gw_route* route = PyLong_AsVoidPtr(PyTuple_GetItem(PyTuple_GetItem(routes, i), 0));
    if (given && route->returns_tuple && !several) continue;
    while (cleared < route->argument_count + route->output_count) seen[cleared++].array = NULL;

    attempt call = {.route = route, .seen = seen};
    PyObject* outputs = Py_XNewRef(given);
    outcome = take_route(&call, request, &outputs);
    if (outcome == MATCHED && route->nest) {
      results = PyObject_CallFunctionObjArgs(route->nest, outputs, NULL);
    } else if (outcome == MATCHED) {
      results = Py_NewRef(route->returns_tuple ? outputs : PyTuple_GetItem(outputs, 0));
    }
    Py_XDECREF(outputs);
  }
  for (Py_ssize_t i = 0; i < cleared; ++i) Py_XDECREF(seen[i].array);
  Py_XDECREF(given);
  return outcome == MISSED ? Py_NewRef(Py_None) : results;
}
