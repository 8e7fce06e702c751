#include "framework.h"

#include <dlfcn.h>
#include <pthread.h>

struct names names;

static struct {
  PyObject *type;
  framework facts;
} known[32];
static size_t known_count;

// From torch's stable C interface.
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, ffn_task task, void *data);
static int32_t (*torch_get_num_threads)(uint32_t *threads);

// torch's pool would hang in a forked child. Without a hook, the library starts threads of its own there.
static bool forked;
static void note_fork(void) { forked = true; }

bool frameworks_init(void) {
#define INTERN_NAME(name) names.name = PyUnicode_InternFromString(#name);
  FOR_EACH_NAME(INTERN_NAME)
  pthread_atfork(NULL, NULL, note_fork);
  return !PyErr_Occurred();
}

static void find_torch_threads(const char *library) {
  void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return;
  *(void **)&torch_get_num_threads = dlsym(handle, "torch_get_num_threads");
  *(void **)&torch_parallel_for = torch_get_num_threads ? dlsym(handle, "torch_parallel_for") : NULL;
}

static const DLPackExchangeAPI *exchange_table(PyObject *capsule) {
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
  const DLPackExchangeAPI *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  return table->header.version.major == DLPACK_MAJOR_VERSION && table->dltensor_from_py_object_no_sync ? table : NULL;
}

static bool learn(PyObject *type, const char *name, framework *result) {
  PyObject *module = PyImport_ImportModule("ffnkit._frameworks");
  PyObject *answer = module ? PyObject_CallMethod(module, "describe_type", "Os", type, name) : NULL;
  PyObject *capsule = NULL;
  const char *library = NULL;
  int kind = 0;
  const bool understood = answer && PyArg_ParseTuple(answer, "iOOz", &kind, &result->adapter, &capsule, &library);
  if (understood) {
    result->kind = (framework_kind)kind;
    result->exchange = exchange_table(capsule);
    if (library && !torch_parallel_for) find_torch_threads(library);
  }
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

static void run_on_torch_threads(void *unused, int64_t count, ffn_task task, void *task_data) {
  (void)unused;
  torch_parallel_for(0, count, 1, task, task_data);
}

bool use_torch_threads(const framework *torch, ffn_context *context) {
  enum { MAX_THREADS = 1024 };
  uint32_t threads = 0;
  if (torch_parallel_for && !forked && torch_get_num_threads(&threads) == 0) {
    context->parallel_for = run_on_torch_threads;
  } else {
    PyObject *count = PyObject_CallMethodObjArgs(torch->adapter, names.threads, NULL);
    if (!count) return false;
    threads = (uint32_t)PyLong_AsLong(count);
    Py_DECREF(count);
  }
  context->threads = threads < MAX_THREADS ? (int32_t)threads : MAX_THREADS;
  return true;
}
