#include "tensor.h"

#include <stdlib.h>

// What NumPy's __array_struct__ holds.
typedef struct {
  int two, dimensions;
  char kind;
  int item_bytes, flags;
  Py_intptr_t *shape, *strides;
  void *data;
} numpy_interface;
enum { NUMPY_ALIGNED = 0x100, NUMPY_NATIVE_ORDER = 0x200, NUMPY_WRITABLE = 0x400 };

static int64_t element_bytes(ffn_dtype dtype) {
  return dtype == FFN_INT64 ? 8 : dtype == FFN_FLOAT32 || dtype == FFN_INT32 ? 4 : 2;
}

const char *dtype_name(ffn_dtype dtype) {
  return dtype == FFN_FLOAT32 ? "float32" : dtype == FFN_FLOAT16 ? "float16" : "bfloat16";
}

PyObject *shape_tuple(const int64_t *shape, int dimensions) {
  PyObject *tuple = PyTuple_New(dimensions);
  for (int i = 0; tuple && i < dimensions; i++) {
    PyObject *size = PyLong_FromLongLong(shape[i]);
    if (!size || PyTuple_SetItem(tuple, i, size)) Py_CLEAR(tuple);
  }
  return tuple;
}

static bool is_empty(const tensor *t) {
  for (int i = 0; i < t->dimensions; i++)
    if (t->shape[i] == 0) return true;
  return false;
}

static bool set_dimensions(tensor *t, const char *name, int dimensions) {
  t->dimensions = dimensions;
  if (dimensions > MAX_DIMENSIONS)
    PyErr_Format(PyExc_ValueError, "%s: expected at most %d dimensions, got %d", name, MAX_DIMENSIONS, dimensions);
  return dimensions <= MAX_DIMENSIONS;
}

// 0 if it is not one that the tensor may have.
static ffn_dtype dtype_for(const tensor *t, DLDataTypeCode code, int bits) {
  if (t->holds_indices) return code != kDLInt ? 0 : bits == 32 ? FFN_INT32 : bits == 64 ? FFN_INT64 : 0;
  if (code == kDLBfloat && bits == 16) return FFN_BFLOAT16;
  return code != kDLFloat ? 0 : bits == 32 ? FFN_FLOAT32 : bits == 16 ? FFN_FLOAT16 : 0;
}

// The adapter knows the types that the exchange formats do not, and raises for those that ffnkit does not have.
static bool ask_for_dtype(tensor *t, const char *name) {
  PyObject *label = PyUnicode_FromString(name);
  PyObject *code =
      label ? PyObject_CallMethodObjArgs(t->framework.adapter, t->holds_indices ? names.index_dtype_of : names.dtype_of,
                                         t->object, label, NULL)
            : NULL;
  if (code) t->dtype = (ffn_dtype)PyLong_AsLong(code);
  Py_XDECREF(label);
  Py_XDECREF(code);
  return code != NULL;
}

static view_result view_numpy(tensor *t, const char *name, const numpy_interface *array) {
  const DLDataTypeCode code = array->kind == 'f' ? kDLFloat : array->kind == 'i' ? kDLInt : kDLOpaqueHandle;
  t->dtype = array->flags & NUMPY_NATIVE_ORDER ? dtype_for(t, code, 8 * array->item_bytes) : 0;
  if (!t->dtype && !ask_for_dtype(t, name)) return FAILED;
  if (!set_dimensions(t, name, array->dimensions)) return FAILED;
  if (!(array->flags & NUMPY_ALIGNED)) {
    PyErr_Format(PyExc_ValueError, "%s: expected an array whose elements are aligned, got one that is not", name);
    return FAILED;
  }
  t->data = array->data;
  t->writable = array->flags & NUMPY_WRITABLE;
  for (int i = 0; i < t->dimensions; i++) {
    t->shape[i] = array->shape[i];
    t->strides[i] = array->strides[i] / array->item_bytes;
  }
  return VIEWED;
}

static view_result view_dlpack(tensor *t, const char *name, const DLTensor *source) {
  t->dtype = dtype_for(t, (DLDataTypeCode)source->dtype.code, source->dtype.bits);
  if (!t->dtype && !ask_for_dtype(t, name)) return FAILED;
  if (!set_dimensions(t, name, source->ndim)) return FAILED;

  const DLDeviceType device = source->device.device_type;
  const bool on_gpu = device == kDLCUDA || device == kDLROCM;
  if (!on_gpu && device != kDLCPU && device != kDLCUDAHost && device != kDLROCMHost) return OPAQUE;
  t->dlpack_device = device;
  t->device = on_gpu ? FFN_DEVICE_GPU : FFN_DEVICE_CPU;
  t->device_index = on_gpu ? source->device.device_id : 0;
  t->data = source->data ? (char *)source->data + source->byte_offset : NULL;
  int64_t dense_stride = 1;
  for (int i = t->dimensions - 1; i >= 0; i--) {
    t->shape[i] = source->shape[i];
    t->strides[i] = source->strides ? source->strides[i] : dense_stride;
    dense_stride *= t->shape[i];
  }
  return t->data || is_empty(t) ? VIEWED : OPAQUE;
}

// The memory outlives the capsule, because the caller still holds the tensor.
static view_result view_torch(tensor *t, const char *name) {
  DLTensor borrowed;
  PyObject *capsule = NULL;
  const DLTensor *source = NULL;
  if (t->framework.exchange) {
    if (t->framework.exchange->dltensor_from_py_object_no_sync(t->object, &borrowed) == 0) source = &borrowed;
  } else if ((capsule = PyObject_CallMethodObjArgs(t->framework.adapter, names.export, t->object, NULL))) {
    source = PyCapsule_GetPointer(capsule, "dltensor");  // a DLManagedTensor starts with its DLTensor
  }
  if (!source) PyErr_Clear();
  const view_result result = source ? view_dlpack(t, name, source) : OPAQUE;
  Py_XDECREF(capsule);
  return result;
}

// The imaginary part of a conjugate is negated lazily. It always has a stride of 2, which keeps this check rare.
static view_result check_lazy_negation(const tensor *t) {
  if (t->dimensions == 0 || t->strides[t->dimensions - 1] == 1) return VIEWED;
  PyObject *negated = PyObject_CallMethodObjArgs(t->object, names.is_neg, NULL);
  Py_XDECREF(negated);
  return !negated ? FAILED : negated == Py_True ? OPAQUE : VIEWED;
}

view_result tensor_view(PyObject *object, const char *name, tensor *t) {
  t->object = object;
  t->device = FFN_DEVICE_CPU;
  t->device_index = 0;
  t->writable = true;
  if (!framework_of(object, name, &t->framework)) return FAILED;
  if (t->framework.kind == FRAMEWORK_TORCH_SUBCLASS) return OPAQUE;
  if (t->framework.kind == FRAMEWORK_TORCH) {
    const view_result result = view_torch(t, name);
    return result == VIEWED ? check_lazy_negation(t) : result;
  }
  PyObject *capsule = PyObject_GetAttr(object, names.__array_struct__);
  const numpy_interface *array = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
  const view_result result = array ? view_numpy(t, name, array) : FAILED;
  Py_XDECREF(capsule);
  return result;
}

bool tensor_address(const framework *f, PyObject *object, void **address) {
  DLTensor view;
  if (f->exchange && f->exchange->dltensor_from_py_object_no_sync(object, &view) == 0) {
    *address = (char *)view.data + view.byte_offset;
    return true;
  }
  PyObject *number = f->exchange ? NULL : PyObject_CallMethod(object, "data_ptr", NULL);
  if (number) *address = PyLong_AsVoidPtr(number);
  Py_XDECREF(number);
  return number != NULL;
}

// The stride of a dimension of size 1 is arbitrary, so it is never looked at.
bool tensor_as_matrix(const tensor *t, ffn_matrix *matrix) {
  const int last = t->dimensions - 1;
  *matrix = ffn_dense_matrix(t->data, t->dtype, 1, t->shape[last]);
  bool regular = matrix->columns == 1 || t->strides[last] == 1;
  for (int i = last - 1; i >= 0; i--) {
    if (t->shape[i] == 1) continue;
    if (matrix->rows == 1) matrix->row_stride = t->strides[i];
    regular = regular && t->strides[i] == matrix->rows * matrix->row_stride;
    matrix->rows *= t->shape[i];
  }
  return regular || is_empty(t);
}

static void find_span(const tensor *t, intptr_t *begin, intptr_t *end) {
  *begin = (intptr_t)t->data;
  *end = *begin + element_bytes(t->dtype);
  for (int i = 0; i < t->dimensions; i++)
    *(t->strides[i] < 0 ? begin : end) += (t->shape[i] - 1) * t->strides[i] * element_bytes(t->dtype);
}

bool tensors_may_overlap(const tensor *a, const tensor *b) {
  intptr_t a_begin = 0, a_end = 0, b_begin = 0, b_end = 0;
  find_span(a, &a_begin, &a_end);
  find_span(b, &b_begin, &b_end);
  return !is_empty(a) && !is_empty(b) && a_begin < b_end && b_begin < a_end;
}

bool tensor_overlaps_itself(const tensor *t) {
  for (int i = 0; i < t->dimensions && !is_empty(t); i++) {
    int64_t inside = 0;
    for (int j = 0; j < t->dimensions; j++)
      if (j != i && llabs(t->strides[j]) <= llabs(t->strides[i])) inside += (t->shape[j] - 1) * llabs(t->strides[j]);
    if (t->shape[i] > 1 && llabs(t->strides[i]) <= inside) return true;
  }
  return false;
}
