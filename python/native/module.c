// ffnkit._native: the operations and the library's tables. See _native.pyi.
#include <stddef.h>
#include <string.h>

#include "operations.h"
#include "packed.h"

static int count_arguments(const operation *described) {
  int count = 0;
  while (count < MAX_ARGUMENTS && described->arguments[count].name) count++;
  return count;
}

static PyObject *run(PyObject *capsule, bool dispatched, PyObject *const *given, Py_ssize_t given_count) {
  const operation *described = PyCapsule_GetPointer(capsule, NULL);
  const int count = count_arguments(described), expected = count + described->takes_out;
  if (given_count != expected)
    return PyErr_Format(PyExc_TypeError, "expected %d arguments, got %zd", expected, given_count);

  call c;
  call_begin(&c, dispatched);
  values read;
  memset(&read, 0, described->args_size);  // of the union, only this operation's part
  memset(&read.flags, 0, sizeof read - offsetof(values, flags));
  read.size = described->args_size;
  for (int i = 0; i < count && !c.state; i++) read_argument(&c, &described->arguments[i], given[i], &read);
  if (!c.state) described->complete(&c, &read, described->takes_out ? given[count] : Py_None);
  return call_finish(&c, described->run, &read, (uint32_t)read.flags);
}

static PyObject *run_directly(PyObject *capsule, PyObject *const *given, Py_ssize_t count) {
  return run(capsule, false, given, count);
}

static PyObject *run_as_kernel(PyObject *capsule, PyObject *const *given, Py_ssize_t count) {
  return run(capsule, true, given, count);
}

static ffn_status run_quantize(const ffn_context *context, const void *args, size_t *bytes) {
  return bytes ? ffn_quantize_workspace(context, args, bytes) : ffn_quantize(context, args);
}

// It is not in the table of operations, because it has no matrix for a result.
static PyObject *quantize(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *weight = NULL, *out = NULL;
  if (!PyArg_ParseTuple(arguments, "OO", &weight, &out)) return NULL;
  call c;
  call_begin(&c, true);
  ffn_quantize_args args = {.size = sizeof args, .out = call_packed(&c, "out", out, 0)};
  if (args.out) args.weight = call_weight(&c, "weight", weight, args.out->experts ? 3 : 2);
  return call_finish(&c, run_quantize, &args, 0);
}

static PyObject *describe_device(PyObject *Py_UNUSED(module), PyObject *arguments) {
  ffn_context context = {.size = sizeof context};
  ffn_device_info info = {.size = sizeof info};
  if (!PyArg_ParseTuple(arguments, "ii", &context.device, &context.device_index)) return NULL;
  if (ffn_describe_device(&context, &info)) return PyErr_Format(PyExc_RuntimeError, "%s", ffn_last_error());
  return Py_BuildValue("ssL", info.name, ffn_tier_name(info.tier), (long long)info.cores);
}

static PyObject *function_for(const operation *described, PyMethodDef *method) {
  PyObject *capsule = PyCapsule_New((void *)described, NULL, NULL);
  PyObject *function = capsule ? PyCFunction_New(method, capsule) : NULL;
  Py_XDECREF(capsule);
  return function;
}

static PyObject *direct_function(const operation *described) {
  static PyMethodDef method = {"direct", (PyCFunction)(void (*)(void))run_directly, METH_FASTCALL, NULL};
  return function_for(described, &method);
}

static PyObject *kernel_function(const operation *described) {
  static PyMethodDef method = {"kernel", (PyCFunction)(void (*)(void))run_as_kernel, METH_FASTCALL, NULL};
  return function_for(described, &method);
}

// Both take over a new reference, or NULL, and leave NULL in place of the container if they fail.
static void append(PyObject **list, PyObject *item) {
  if (*list && (!item || PyList_Append(*list, item))) Py_CLEAR(*list);
  Py_XDECREF(item);
}

static void insert(PyObject **dictionary, const char *key, PyObject *value) {
  if (*dictionary && (!value || PyDict_SetItemString(*dictionary, key, value))) Py_CLEAR(*dictionary);
  Py_XDECREF(value);
}

static PyObject *list_arguments(const operation *described) {
  PyObject *list = PyList_New(0);
  for (const argument *a = described->arguments; list && a < described->arguments + count_arguments(described); a++)
    append(&list, Py_BuildValue("ssz", schema_type(a->kind), a->name, a->usual));
  return list;
}

static PyObject *by_operation(PyObject *(*make)(const operation *)) {
  PyObject *table = PyDict_New();
  for (int i = 0; table && operation_at(i); i++) insert(&table, operation_at(i)->name, make(operation_at(i)));
  return table;
}

static PyObject *list_activations(void) {
  PyObject *list = PyList_New(0);
  ffn_activation a;
  const char *name = NULL;
  for (int32_t code = 0; list && (name = ffn_activation_name(code, &a)); code++)
    append(&list, Py_BuildValue("s(ifffff)", name, a.function, a.alpha, a.gate_limit, a.activated_limit, a.up_limit,
                                a.up_offset));
  return list;
}

static PyObject *list_dtypes(void) {
  PyObject *table = PyDict_New();
  for (ffn_dtype code = 1; table && code < FFN_DTYPE_LIMIT; code++) {
    ffn_pack pack;
    const char *name = ffn_dtype_name(code, &pack);
    if (name) insert(&table, name, Py_BuildValue("iiii", code, pack.rows, pack.columns, pack.bytes));
  }
  return table;
}

static bool add(PyObject *module, const char *name, PyObject *value) {
  const bool added = PyModule_AddObjectRef(module, name, value) == 0;
  Py_XDECREF(value);
  return added;
}

static bool fill(PyObject *module) {
  return add(module, "direct", by_operation(direct_function)) &&
         add(module, "kernels", by_operation(kernel_function)) &&
         add(module, "arguments", by_operation(list_arguments)) && add(module, "activations", list_activations()) &&
         add(module, "dtypes", list_dtypes()) && PyModule_AddStringConstant(module, "version", ffn_version()) == 0 &&
         PyModule_AddStringConstant(module, "build", ffn_build_description()) == 0 &&
         PyModule_AddIntMacro(module, FFN_MAX_EXPERTS) == 0;
}

PyMODINIT_FUNC PyInit__native(void) {
  static PyMethodDef methods[] = {{"describe_device", describe_device, METH_VARARGS, NULL},
                                  {"quantize", quantize, METH_VARARGS, NULL},
                                  {"set_packed_type", set_packed_type, METH_O, NULL},
                                  {NULL, NULL, 0, NULL}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ffnkit._native", .m_size = -1,
                                   .m_methods = methods};
  PyObject *module = frameworks_init() ? PyModule_Create(&definition) : NULL;
  if (module && !fill(module)) Py_CLEAR(module);
  return module;
}
