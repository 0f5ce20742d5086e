/* Python's way into the launcher, into DLPack capsules and into XLA's handlers. It keeps to the stable ABI. */
#include "dispatch.h"
#include "ffi.h"

static PyObject *out_name, *kernels_name, *routes_name, *slow_name;

/* Calling a Dispatcher tries `self._kernels.routes`, and then `self._call_slowly`. Written in Python, these few lines
 * would add over half a microsecond to every call. */
static PyObject* call_dispatcher(PyObject* self, PyObject* args, PyObject* kwargs) {
  PyObject* out = kwargs ? PyDict_GetItemWithError(kwargs, out_name) : NULL;
  const gw_request request = {args, kwargs, out == Py_None ? NULL : out, kwargs ? PyDict_Size(kwargs) - !!out : 0, 0};
  PyObject* kernels = PyObject_GetAttr(self, kernels_name);
  PyObject* routes = kernels ? PyObject_GetAttr(kernels, routes_name) : NULL;
  PyObject* results = routes ? gw_dispatch(routes, &request) : NULL;
  Py_XDECREF(kernels);
  Py_XDECREF(routes);
  if (results != Py_None) return results;
  Py_DECREF(results);
  PyObject* slowly = PyObject_GetAttr(self, slow_name);
  results = slowly ? PyObject_Call(slowly, args, kwargs) : NULL;
  Py_XDECREF(slowly);
  return results;
}

/* A Witness's `holds` checks its attribute `guards`. Dynamo would trace a property in Python, but it takes one in C
 * for a plain value, and so reads it again before each run of its graph. */
static PyObject* witness_holds(PyObject* self, void* unused) {
  PyObject* guards = PyObject_GetAttrString(self, "guards");
  PyObject* answer = guards ? PyBool_FromLong(gw_guards_hold(guards)) : NULL;
  Py_XDECREF(guards);
  return answer;
}

/* dispatch_checked(routes, args, kwargs, out) -> the results, or None if no route serves the call. Python has checked
 * its guards and `out`. */
static PyObject* dispatch_checked(PyObject* module, PyObject* args) {
  PyObject* routes;
  gw_request request = {.is_checked = 1};
  if (!PyArg_ParseTuple(args, "O!O!O!O", &PyTuple_Type, &routes, &PyTuple_Type, &request.args, &PyDict_Type,
                        &request.kwargs, &request.out)) {
    return NULL;
  }
  request.keyword_count = PyDict_Size(request.kwargs);
  return gw_dispatch(routes, &request);
}

/* launch(driver, recipe, call) -> status. For a route's own `launch`, with the addresses that it was given. */
static PyObject* launch(PyObject* module, PyObject* args) {
  Py_ssize_t driver, recipe, call;
  if (!PyArg_ParseTuple(args, "nnn", &driver, &recipe, &call)) return NULL;
  PyThreadState* state = PyEval_SaveThread();
  const int status = gw_launch((const gw_driver*)driver, (const gw_recipe*)recipe, (const gw_call*)call);
  PyEval_RestoreThread(state);
  return PyLong_FromLong(status);
}

/* exchange_api(array) -> the address of a DLPack exchange table that can describe it, or 0 */
static PyObject* exchange_api(PyObject* module, PyObject* array) {
  PyObject* capsule = PyObject_GetAttrString((PyObject*)Py_TYPE(array), "__dlpack_c_exchange_api__");
  const dl_exchange* table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  dl_tensor tensor;
  const int works = table && table->major == DL_MAJOR && table->describe && table->describe(array, &tensor) == 0;
  Py_XDECREF(capsule); /* the table lives as long as the process */
  PyErr_Clear();
  return PyLong_FromVoidPtr(works ? (void*)table : NULL);
}

/* The numbers as a tuple, or None for the NULL by which DLPack means packed strides. */
static PyObject* tuple_of(const int64_t* numbers, int count) {
  if (!numbers && count > 0) Py_RETURN_NONE;
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i) PyTuple_SetItem(tuple, i, PyLong_FromLongLong(numbers[i]));
  return tuple;
}

/* read_dlpack(capsule) -> (address, shape, strides or None, (type code, bits, lanes), whether it is read-only)
 *
 * The capsule is not consumed: it keeps the memory alive, and frees it when it is dropped. */
static PyObject* read_dlpack(PyObject* module, PyObject* capsule) {
  const dl_versioned* versioned =
      PyCapsule_IsValid(capsule, "dltensor_versioned") ? PyCapsule_GetPointer(capsule, "dltensor_versioned") : NULL;
  if (versioned && versioned->major != DL_MAJOR) {
    return PyErr_Format(PyExc_BufferError, "it has version %u, and gemmweave knows %d", versioned->major, DL_MAJOR);
  }
  const dl_tensor* tensor = versioned ? &versioned->tensor : PyCapsule_GetPointer(capsule, "dltensor");
  if (!tensor) return NULL;
  return Py_BuildValue("NNN(iii)N", PyLong_FromVoidPtr(tensor->data + tensor->byte_offset),
                       tuple_of(tensor->shape, tensor->rank), tuple_of(tensor->strides, tensor->rank),
                       tensor->type_code, tensor->type_bits, tensor->type_lanes,
                       PyBool_FromLong(versioned && versioned->flags & DL_READ_ONLY));
}

/* workspace_bytes(recipe, rows, batches) -> the bytes, or a negative status */
static PyObject* workspace_bytes(PyObject* module, PyObject* args) {
  Py_ssize_t recipe, rows, batches;
  if (!PyArg_ParseTuple(args, "nnn", &recipe, &rows, &batches)) return NULL;
  return PyLong_FromLongLong(gw_workspace_bytes((const gw_recipe*)recipe, rows, batches));
}

/* ffi_handlers() -> capsules of XLA's handlers, for the host and for a GPU */
static PyObject* ffi_handlers(PyObject* module, PyObject* unused) {
  return Py_BuildValue("NN", PyCapsule_New(gw_ffi_on_host, NULL, NULL), PyCapsule_New(gw_ffi_on_gpu, NULL, NULL));
}

/* add_ffi_call(the address of a gw_ffi_call). The GIL lets one thread at a time do so. */
static PyObject* add_ffi_call(PyObject* module, PyObject* address) {
  gw_ffi_call* call = PyLong_AsVoidPtr(address);
  if (!call) return NULL;
  gw_ffi_add(call);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"launch", launch, METH_VARARGS, NULL},
    {"dispatch_checked", dispatch_checked, METH_VARARGS, NULL},
    {"exchange_api", exchange_api, METH_O, NULL},
    {"read_dlpack", read_dlpack, METH_O, NULL},
    {"workspace_bytes", workspace_bytes, METH_VARARGS, NULL},
    {"ffi_handlers", ffi_handlers, METH_NOARGS, NULL},
    {"add_ffi_call", add_ffi_call, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

/* Adds a type that Python may subclass, and that has this one slot. */
static int add_type(PyObject* module, const char* name, int slot, void* value) {
  PyType_Slot slots[] = {{slot, value}, {0, NULL}};
  PyType_Spec spec = {.name = name, .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, .slots = slots};
  PyObject* type = PyType_FromSpec(&spec);
  const int status = type ? PyModule_AddType(module, (PyTypeObject*)type) : -1;
  Py_XDECREF(type);
  return status;
}

static int set_up(PyObject* module) {
  static PyGetSetDef attributes[] = {{"holds", witness_holds, NULL, NULL, NULL}, {NULL}};
  out_name = PyUnicode_InternFromString("out");
  kernels_name = PyUnicode_InternFromString("_kernels");
  routes_name = PyUnicode_InternFromString("routes");
  slow_name = PyUnicode_InternFromString("_call_slowly");
  if (PyErr_Occurred()) return -1;
  if (add_type(module, "gemmweave.runtime._native.Dispatcher", Py_tp_call, call_dispatcher)) return -1;
  return add_type(module, "gemmweave.runtime._native.Witness", Py_tp_getset, attributes);
}

static PyModuleDef_Slot steps[] = {{Py_mod_exec, set_up}, {0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods, .m_slots = steps};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
