#include "framework.h"

#include <dlfcn.h>

struct names names;
struct torch_functions torch_functions;

static struct {
  PyObject *type;
  framework facts;
} known[32];
static size_t known_count;

bool frameworks_init(void) {
#define INTERN_NAME(name) names.name = PyUnicode_InternFromString(#name);
  FOR_EACH_NAME(INTERN_NAME)
  return !PyErr_Occurred();
}

static bool find_torch_functions(const char *library) {
  struct torch_functions *found = &torch_functions;
  void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return false;
  *(void **)&found->get_num_threads = dlsym(handle, "torch_get_num_threads");
  *(void **)&found->get_storage_size = dlsym(handle, "aoti_torch_get_storage_size");
  *(void **)&found->get_storage_offset = dlsym(handle, "aoti_torch_get_storage_offset");
  return found->get_num_threads && found->get_storage_size && found->get_storage_offset;
}

static const DLPackExchangeAPI *exchange_table(PyObject *capsule) {
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
  const DLPackExchangeAPI *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  return table->header.version.major == DLPACK_MAJOR_VERSION && table->dltensor_from_py_object_no_sync ? table : NULL;
}

static bool connect_to_torch(const char *library, PyObject *capsule, const char *name, framework *result) {
  // Describing the CPU has the library look for torch's OpenMP runtime at once.
  const ffn_context cpu = {.size = sizeof cpu, .max_tier = FFN_TIER_SCALAR};
  if (!torch_functions.get_num_threads) ffn_describe_device(&cpu, &(ffn_device_info){.size = sizeof(ffn_device_info)});
  result->exchange = exchange_table(capsule);
  if (result->exchange && find_torch_functions(library)) return true;
  PyErr_Format(PyExc_TypeError, "%s: expected a tensor of torch 2.11 or later, got one of an older version", name);
  return false;
}

static bool learn(PyObject *type, const char *name, framework *result) {
  PyObject *module = PyImport_ImportModule("ffnkit._frameworks");
  PyObject *answer = module ? PyObject_CallMethod(module, "describe_type", "Os", type, name) : NULL;
  PyObject *capsule = NULL;
  const char *library = NULL;
  int intercepts = 0;
  *result = (framework){0};
  bool understood = answer && PyArg_ParseTuple(answer, "OpOz", &result->adapter, &intercepts, &capsule, &library);
  result->intercepts = intercepts;
  result->is_torch = library != NULL;
  if (understood && library) understood = connect_to_torch(library, capsule, name, result);
  Py_XDECREF(answer);
  Py_XDECREF(module);
  return understood;
}

static bool recall(const PyObject *type, framework *result) {
  for (size_t i = 0; i < known_count; i++)
    if (known[i].type == type) {
      *result = known[i].facts;
      return true;
    }
  return false;
}

bool framework_of(PyObject *object, const char *name, framework *result) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  if (recall(type, result)) return true;
  if (!learn(type, name, result)) return false;
  // Learning runs Python code, during which other threads may have added the type.
  if (!recall(type, result) && known_count < sizeof known / sizeof *known) {
    known[known_count].type = Py_NewRef(type);
    known[known_count++].facts = *result;
  }
  return true;
}
