#include "tensor.h"

// What NumPy's __array_struct__ holds.
typedef struct {
  int two, dimensions;
  char kind;
  int item_bytes, flags;
  Py_intptr_t *shape, *strides;
  void *data;
} numpy_interface;
enum { NUMPY_ALIGNED = 0x100, NUMPY_NATIVE_ORDER = 0x200, NUMPY_WRITABLE = 0x400 };

int64_t element_bytes(ffn_dtype dtype) {
  if (dtype == FFN_FLOAT16 || dtype == FFN_BFLOAT16) return 2;  // the usual ones are spared the search
  if (dtype == FFN_FLOAT32) return 4;
  ffn_pack pack = {.bytes = 1};
  ffn_dtype_name(dtype, &pack);
  return pack.bytes;
}

PyObject *shape_tuple(const int64_t *leading, int count, int64_t last) {
  PyObject *tuple = PyTuple_New(count + 1);
  for (int i = 0; tuple && i <= count; i++) {
    PyObject *size = PyLong_FromLongLong(i < count ? leading[i] : last);
    if (!size || PyTuple_SetItem(tuple, i, size)) Py_CLEAR(tuple);
  }
  return tuple;
}

bool tensor_is_empty(const tensor *t) {
  for (int i = 0; i < t->dimensions; i++)
    if (t->shape[i] == 0) return true;
  return false;
}

double tensor_elements(const tensor *t) {
  double elements = 1;
  for (int i = 0; i < t->dimensions; i++) elements *= (double)t->shape[i];
  return elements;
}

static bool set_dimensions(tensor *t, int dimensions) {
  t->dimensions = dimensions;
  if (dimensions > MAX_DIMENSIONS)
    PyErr_Format(PyExc_ValueError, "%s: expected at most %d dimensions, got %d", t->name, MAX_DIMENSIONS, dimensions);
  return dimensions <= MAX_DIMENSIONS;
}

enum { NOT_KNOWN = -1 };

static ffn_dtype float_dtype(DLDataTypeCode code, int bits) {
  if (code == kDLBfloat && bits == 16) return FFN_BFLOAT16;
  return code != kDLFloat ? NOT_KNOWN : bits == 32 ? FFN_FLOAT32 : bits == 16 ? FFN_FLOAT16 : NOT_KNOWN;
}

static ffn_dtype part_dtype(DLDataTypeCode code, int bits) {
  switch (code) {
    case kDLInt: return bits == 32 ? FFN_INT32 : bits == 8 ? FFN_INT8 : NOT_KNOWN;
    case kDLUInt: return bits == 8 ? BYTES : NOT_KNOWN;
    case kDLFloat8_e4m3fn: return FFN_FP8;
    case kDLFloat8_e8m0fnu: return FFN_E8M0;
    default: return float_dtype(code, bits);
  }
}

// NOT_KNOWN if it is not one that the tensor may have.
static ffn_dtype dtype_for(const tensor *t, DLDataTypeCode code, int bits) {
  if (t->holds == HOLDS_FLOATS) return float_dtype(code, bits);
  if (t->holds == HOLDS_PART) return part_dtype(code, bits);
  return code != kDLInt ? NOT_KNOWN : bits == 32 ? FFN_INT32 : bits == 64 ? FFN_INT64 : NOT_KNOWN;
}

// The adapter knows the types that the exchange formats do not, and raises for those that ffnkit does not have.
static bool ask_for_dtype(tensor *t) {
  PyObject *label = PyUnicode_FromString(t->name);
  PyObject *const methods[] = {
      [HOLDS_FLOATS] = names.dtype_of, [HOLDS_INDICES] = names.index_dtype_of, [HOLDS_PART] = names.part_dtype_of};
  PyObject *code =
      label ? PyObject_CallMethodObjArgs(t->framework.adapter, methods[t->holds], t->object, label, NULL) : NULL;
  if (code) t->dtype = (ffn_dtype)PyLong_AsLong(code);
  Py_XDECREF(label);
  Py_XDECREF(code);
  return code != NULL;
}

static DLDataTypeCode numpy_code(const numpy_interface *array) {
  return array->kind == 'f' ? kDLFloat : array->kind == 'i' ? kDLInt : array->kind == 'u' ? kDLUInt : kDLOpaqueHandle;
}

static view_result view_numpy(tensor *t, const numpy_interface *array) {
  const DLDataTypeCode code = numpy_code(array);
  t->dtype = array->flags & NUMPY_NATIVE_ORDER ? dtype_for(t, code, 8 * array->item_bytes) : NOT_KNOWN;
  if (t->dtype == NOT_KNOWN && !ask_for_dtype(t)) return FAILED;
  if (!set_dimensions(t, array->dimensions)) return FAILED;
  if (!(array->flags & NUMPY_ALIGNED)) {
    PyErr_Format(PyExc_ValueError, "%s: expected an array whose elements are aligned, got one that is not", t->name);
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

static view_result view_dlpack(tensor *t, const DLTensor *source) {
  t->dtype = dtype_for(t, (DLDataTypeCode)source->dtype.code, source->dtype.bits);
  if (t->dtype == NOT_KNOWN && !ask_for_dtype(t)) return FAILED;
  if (!set_dimensions(t, source->ndim)) return FAILED;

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
  return VIEWED;
}

// Sharding and offloading free or shrink a storage under the tensors that view it. A wrapper may have none at all.
static bool values_are_in_memory(const tensor *t, void *implementation) {
  torch_details details;
  if (!t->data || !torch_details_of(t->object, implementation, &details) || details.is_negated) return false;
  const intptr_t storage = (intptr_t)t->data - details.storage_offset * element_bytes(t->dtype);
  return storage && tensor_span(t).end <= storage + details.storage_bytes;
}

// DLPack refuses any tensor that is not strided.
static view_result view_torch(tensor *t, void *implementation) {
  DLTensor borrowed;
  if (torch_exchange->dltensor_from_py_object_no_sync(t->object, &borrowed)) {
    PyErr_Clear();
    return OPAQUE;
  }
  const view_result result = view_dlpack(t, &borrowed);
  return result || tensor_is_empty(t) || values_are_in_memory(t, implementation) ? result : OPAQUE;
}

// The memory outlives the capsule, because the caller still holds the array.
static const numpy_interface *open_numpy(PyObject *array, PyObject **capsule) {
  *capsule = PyObject_GetAttr(array, names.__array_struct__);
  return *capsule ? PyCapsule_GetPointer(*capsule, NULL) : NULL;
}

view_result tensor_view(tensor *t, void *implementation) {
  t->device = FFN_DEVICE_CPU;
  t->device_index = 0;
  t->writable = true;
  if (t->framework.is_torch) return view_torch(t, implementation);
  PyObject *capsule = NULL;
  const numpy_interface *array = open_numpy(t->object, &capsule);
  const view_result result = array ? view_numpy(t, array) : FAILED;
  Py_XDECREF(capsule);
  return result;
}

view_result tensor_address(const framework *f, PyObject *object, void **address) {
  if (f->is_torch) {
    DLTensor view;
    if (torch_exchange->dltensor_from_py_object_no_sync(object, &view)) return FAILED;
    *address = view.data ? (char *)view.data + view.byte_offset : NULL;
    return VIEWED;
  }
  PyObject *capsule = NULL;
  const numpy_interface *array = open_numpy(object, &capsule);
  if (array) *address = array->data;
  Py_XDECREF(capsule);
  return array ? VIEWED : FAILED;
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
  return regular || tensor_is_empty(t);
}

span tensor_span(const tensor *t) {
  const int64_t bytes = element_bytes(t->dtype);
  span result = {(intptr_t)t->data, (intptr_t)t->data + bytes};
  for (int i = 0; i < t->dimensions; i++)
    *(t->strides[i] < 0 ? &result.begin : &result.end) += (t->shape[i] - 1) * t->strides[i] * bytes;
  return result;
}
