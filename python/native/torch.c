#include "torch.h"

#include <dlfcn.h>
#include <string.h>

const DLPackExchangeAPI *torch_exchange;

// Attributes of the adapter, which describes them.
// clang-format off
#define FOR_EACH_MEMBER(X) \
  X(library) \
  X(exchange) \
  X(address) \
  X(is_neg) \
  X(wants_gradients) \
  X(has_function_modes) \
  X(forward_ad) \
  X(forward_ad_level) \
  X(is_profiling) \
  X(profiler) \
  X(profiler_flag) \
  X(added_keys) \
  X(bits_of_keys) \
  X(unusual_keys)
// clang-format on
#define DECLARE_MEMBER(name) PyObject *name;
static struct { FOR_EACH_MEMBER(DECLARE_MEMBER) } python;
static descrgetfunc get_address;
static uint64_t unusual_keys;

// A handle is the address of a pointer to the tensor's implementation. Those that return an int32_t are of torch's
// stable C interface, where 0 is success.
static struct {
  int32_t (*get_num_threads)(uint32_t *threads);
  int32_t (*get_storage_size)(void **handle, int64_t *bytes);
  int32_t (*get_storage_offset)(void **handle, int64_t *elements);
  void *library;

  // Any of these may be missing. Python then gives the same answer, 0.1 µs later.
  bool (*is_neg)(void **handle), (*requires_grad)(void *implementation);
  bool (*wants_gradients)(void), (*has_function_modes)(void), (*is_profiling)(void);

  // These make a tensor in half of Python's time. A torch before 2.14 has `wrap` in place of `to_python`.
  int32_t (*empty_strided)(int64_t dimensions, const int64_t *shape, const int64_t *strides, int32_t dtype,
                           int32_t device, int32_t device_index, void ***handle);
  int32_t (*get_data)(void **handle, void **data);
  int32_t (*to_python)(void **handle, void *type, PyObject **tensor);
  PyObject *(*wrap)(void **handle);
  int32_t (*delete_handle)(void **handle);
  int32_t cpu, dtypes[FFN_INT64 + 1];  // torch's numbers for them
  bool makes_tensors;
} compiled;

#define FIND(member, symbol) (*(void **)&compiled.member = dlsym(compiled.library, symbol))

static bool find_number(const char *symbol, int32_t *number) {
  int32_t (*get)(void) = NULL;
  *(void **)&get = dlsym(compiled.library, symbol);
  if (get) *number = get();
  return get;
}

static bool find_tensor_makers(void) {
  const bool wraps =
      FIND(to_python, "torch_tensor_to_pyobject") || FIND(wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE");
  return wraps && FIND(empty_strided, "aoti_torch_empty_strided") && FIND(get_data, "aoti_torch_get_data_ptr") &&
         FIND(delete_handle, "aoti_torch_delete_tensor_object") &&
         find_number("aoti_torch_device_type_cpu", &compiled.cpu) &&
         find_number("aoti_torch_dtype_float32", &compiled.dtypes[FFN_FLOAT32]) &&
         find_number("aoti_torch_dtype_float16", &compiled.dtypes[FFN_FLOAT16]) &&
         find_number("aoti_torch_dtype_bfloat16", &compiled.dtypes[FFN_BFLOAT16]) &&
         find_number("aoti_torch_dtype_int64", &compiled.dtypes[FFN_INT64]);
}

static bool find_compiled_functions(void) {
  const char *path = PyUnicode_AsUTF8AndSize(python.library, NULL);
  compiled.library = path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  if (!compiled.library) return false;
  FIND(is_neg, "_ZN2at6native6is_negERKNS_6TensorE");
  FIND(requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv");
  FIND(wants_gradients, "aoti_torch_grad_mode_is_enabled");
  FIND(has_function_modes, "_ZN2at4impl27torch_function_mode_enabledEv");
  FIND(is_profiling, "_ZN5torch8profiler4impl15profilerEnabledEv");
  compiled.makes_tensors = find_tensor_makers();
  return FIND(get_num_threads, "torch_get_num_threads") && FIND(get_storage_size, "aoti_torch_get_storage_size") &&
         FIND(get_storage_offset, "aoti_torch_get_storage_offset");
}

static const DLPackExchangeAPI *exchange_table(PyObject *capsule) {
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
  const DLPackExchangeAPI *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  return table->header.version.major == DLPACK_MAJOR_VERSION && table->dltensor_from_py_object_no_sync ? table : NULL;
}

bool torch_connect(PyObject *adapter) {
  if (torch_exchange) return true;
#define GET_MEMBER(name)                                \
  python.name = PyObject_GetAttrString(adapter, #name); \
  if (!python.name) return false;
  FOR_EACH_MEMBER(GET_MEMBER)
  unusual_keys = PyLong_AsUnsignedLongLongMask(python.unusual_keys);
  *(void **)&get_address = PyType_GetSlot(Py_TYPE(python.address), Py_tp_descr_get);
  if (get_address && find_compiled_functions()) torch_exchange = exchange_table(python.exchange);
  if (!torch_exchange) PyErr_SetString(PyExc_RuntimeError, "ffnkit needs torch 2.11 or later");

  // Describing the CPU has the library look for torch's OpenMP runtime at once.
  const ffn_context cpu = {.size = sizeof cpu, .max_tier = FFN_TIER_SCALAR};
  ffn_describe_device(&cpu, &(ffn_device_info){.size = sizeof(ffn_device_info)});
  return torch_exchange != NULL;
}

// These take a new reference, or a failure, and give -1 for the second.
static int truth_of(PyObject *answer) {
  const int truth = answer ? answer == Py_True : -1;
  Py_XDECREF(answer);
  return truth;
}

static int ask(bool (*in_c)(void), PyObject *in_python) {
  return in_c ? in_c() : truth_of(PyObject_CallNoArgs(in_python));
}

// Asking takes as long as all the other checks. So a thread does not ask while its keys, which are compared only as
// bytes, are what they were when the answer was no. If torch does not show where they lie, it asks every time.
static int has_unusual_keys(void) {
  static _Thread_local struct {
    bool has_looked;
    const void *present;
    uint64_t usual[2];
  } own;
  if (own.present && memcmp(own.present, own.usual, sizeof own.usual) == 0) return 0;

  PyObject *keys = PyObject_CallNoArgs(python.added_keys);
  PyObject *bits = keys ? PyObject_CallFunctionObjArgs(python.bits_of_keys, keys, NULL) : NULL;
  const int found = bits ? (PyLong_AsUnsignedLongLongMask(bits) & unusual_keys) != 0 : -1;
  Py_XDECREF(bits);
  Py_XDECREF(keys);
  if (found) return found;

  if (!own.has_looked) own.present = dlsym(compiled.library, "_ZN3c104impl26raw_local_dispatch_key_setE");
  own.has_looked = true;
  if (own.present) memcpy(own.usual, own.present, sizeof own.usual);
  return 0;
}

static int is_not_negative(PyObject *number) {
  const int truth = number ? PyLong_AsLong(number) >= 0 : -1;
  Py_XDECREF(number);
  return truth;
}

int torch_is_watched(void) {
  int watched = ask(compiled.has_function_modes, python.has_function_modes);
  if (!watched) watched = has_unusual_keys();
  if (!watched) watched = is_not_negative(PyObject_GetAttr(python.forward_ad, python.forward_ad_level));
  if (!watched) watched = ask(compiled.is_profiling, python.is_profiling);
  if (!watched) watched = truth_of(PyObject_GetAttr(python.profiler, python.profiler_flag));
  return watched;
}

int torch_wants_gradients(void) { return ask(compiled.wants_gradients, python.wants_gradients); }

void *torch_implementation_of(PyObject *tensor) {
  PyObject *address = get_address(python.address, tensor, NULL);
  void *implementation = address ? PyLong_AsVoidPtr(address) : NULL;
  Py_XDECREF(address);
  if (!implementation) PyErr_Clear();
  return implementation;
}

int torch_requires_grad(PyObject *tensor, void *implementation) {
  if (implementation && compiled.requires_grad) return compiled.requires_grad(implementation);
  return truth_of(PyObject_GetAttrString(tensor, "requires_grad"));
}

bool torch_details_of(PyObject *tensor, void *implementation, torch_details *details) {
  if (!implementation || compiled.get_storage_size(&implementation, &details->storage_bytes) ||
      compiled.get_storage_offset(&implementation, &details->storage_offset))
    return false;
  details->is_negated = compiled.is_neg ? compiled.is_neg(&implementation)
                                        : truth_of(PyObject_CallFunctionObjArgs(python.is_neg, tensor, NULL));
  return true;
}

static PyObject *as_object(void **handle) {
  if (!compiled.to_python) return compiled.wrap(handle);
  PyObject *made = NULL;
  return compiled.to_python(handle, NULL, &made) ? NULL : made;
}

PyObject *torch_empty_on_cpu(int dimensions, const int64_t *shape, const int64_t *strides, ffn_dtype dtype,
                             void **data) {
  const bool knows_dtype = dtype == FFN_FLOAT32 || dtype == FFN_FLOAT16 || dtype == FFN_BFLOAT16 || dtype == FFN_INT64;
  void **handle = NULL;
  if (!compiled.makes_tensors || !knows_dtype ||
      compiled.empty_strided(dimensions, shape, strides, compiled.dtypes[dtype], compiled.cpu, 0, &handle))
    return NULL;
  PyObject *made = compiled.get_data(handle, data) ? NULL : as_object(handle);
  if (!made) PyErr_Clear();
  compiled.delete_handle(handle);
  return made;
}

int32_t torch_threads(void) {
  enum { MAX_THREADS = 1024 };
  uint32_t threads = 0;
  compiled.get_num_threads(&threads);
  return threads < MAX_THREADS ? (int32_t)threads : MAX_THREADS;
}
