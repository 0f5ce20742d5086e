/* Python's way into the launcher, and into DLPack capsules. It keeps to the stable ABI. */
#include "dispatch.h"

/* dispatch(routes, arguments, out, overlap_is_checked) -> the results, or None
 *
 * Each route is a tuple: the address of a gw_route, and whatever keeps it alive. */
static PyObject* dispatch(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (count != 4 || !PyTuple_Check(args[0]) || !PyTuple_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "dispatch takes two tuples, an out and a flag");
  }
  return gw_dispatch(args[0], args[1], args[2], args[3] == Py_True);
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
  const int works = table && table->major == 1 && table->describe && table->describe(array, &tensor) == 0;
  Py_XDECREF(capsule); /* the table lives as long as the process */
  PyErr_Clear();
  return PyLong_FromVoidPtr(works ? (void*)table : NULL);
}

static PyObject* tuple_of(const int64_t* numbers, int count) {
  if (!numbers && count > 0) Py_RETURN_NONE;
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i) PyTuple_SetItem(tuple, i, PyLong_FromLongLong(numbers[i]));
  return tuple;
}

/* read_dlpack(capsule) -> (address, shape, strides or None, type code, bits)
 *
 * The capsule is not consumed: it keeps the memory alive, and frees it when it is dropped. */
static PyObject* read_dlpack(PyObject* module, PyObject* capsule) {
  const dl_tensor* tensor = PyCapsule_GetPointer(capsule, "dltensor");
  if (!tensor) return NULL;
  return Py_BuildValue("NNNii", PyLong_FromVoidPtr(tensor->data + tensor->byte_offset),
                       tuple_of(tensor->shape, tensor->rank), tuple_of(tensor->strides, tensor->rank),
                       tensor->type_code, tensor->type_bits * tensor->type_lanes);
}

static PyMethodDef methods[] = {
    {"launch", launch, METH_VARARGS, NULL},
    {"dispatch", (PyCFunction)(void (*)(void))dispatch, METH_FASTCALL, NULL},
    {"exchange_api", exchange_api, METH_O, NULL},
    {"read_dlpack", read_dlpack, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
