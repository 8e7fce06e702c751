#include "framework.h"

#include "torch.h"

struct names names;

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

static bool learn(PyObject *type, const char *name, framework *result) {
  PyObject *module = PyImport_ImportModule("ffnkit._frameworks");
  PyObject *answer = module ? PyObject_CallMethod(module, "describe_type", "Os", type, name) : NULL;
  int is_torch = 0, intercepts = 0;
  const bool understood = answer && PyArg_ParseTuple(answer, "Opp", &result->adapter, &is_torch, &intercepts);
  result->is_torch = is_torch;
  result->intercepts = intercepts;
  Py_XDECREF(answer);
  Py_XDECREF(module);
  return understood && (!is_torch || torch_connect(result->adapter));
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
