/* Python's way into the launcher, and into DLPack capsules. It keeps to the stable ABI. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "launcher.h"

/* launch(driver, recipe, rows, batches, strides, values, stream, workspace, workspace_bytes) -> status
 *
 * `driver` and `recipe` are addresses. `strides` is a packed gw_port for each port, and `values` a list
 * that completes them: an int is an address, and a float a scalar. */
static PyObject* launch(PyObject* module, PyObject* args) {
  unsigned long long driver, recipe, stream, workspace;
  long long rows, batches, workspace_bytes;
  const char* strides;
  Py_ssize_t bytes;
  PyObject* values;
  if (!PyArg_ParseTuple(args, "KKLLy#O!KKL", &driver, &recipe, &rows, &batches, &strides, &bytes, &PyList_Type, &values,
                        &stream, &workspace, &workspace_bytes)) {
    return NULL;
  }
  gw_port ports[GW_MAX_PORTS];
  const Py_ssize_t count = PyList_Size(values);
  if (count > GW_MAX_PORTS || bytes != count * (Py_ssize_t)sizeof(gw_port)) {
    return PyErr_Format(PyExc_ValueError, "%zd bytes of strides do not describe %zd ports", bytes, count);
  }
  memcpy(ports, strides, bytes);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* value = PyList_GetItem(values, i);
    if (PyFloat_Check(value)) {
      ports[i].scalar = (float)PyFloat_AsDouble(value);
    } else {
      ports[i].tensor.data = PyLong_AsVoidPtr(value);
    }
  }
  if (PyErr_Occurred()) return NULL;

  const gw_call call = {ports, rows, batches, (void*)stream, (void*)workspace, workspace_bytes};
  PyThreadState* state = PyEval_SaveThread(); /* a full launch queue blocks */
  const int status = gw_launch((const gw_driver*)driver, (const gw_recipe*)recipe, &call);
  PyEval_RestoreThread(state);
  return PyLong_FromLong(status);
}

/* workspace_bytes(recipe, rows, batches) -> bytes, or a negative status */
static PyObject* workspace_bytes(PyObject* module, PyObject* args) {
  unsigned long long recipe;
  long long rows, batches;
  if (!PyArg_ParseTuple(args, "KLL", &recipe, &rows, &batches)) return NULL;
  return PyLong_FromLongLong(gw_workspace_bytes((const gw_recipe*)recipe, rows, batches));
}

typedef struct { /* DLTensor */
  char* data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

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
    {"workspace_bytes", workspace_bytes, METH_VARARGS, NULL},
    {"read_dlpack", read_dlpack, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
