// ffnkit._native: the operations, with positional arguments in the order of their torch schemas, and then `out`.
#include "call.h"

static bool has_arguments(Py_ssize_t count, Py_ssize_t expected) {
  if (count != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, count);
  return count == expected;
}

static double number(call *c, const char *name, PyObject *object) {
  const double value = c->state ? 0 : PyFloat_AsDouble(object);
  if (value != -1 || !PyErr_Occurred()) return value;
  PyErr_Clear();
  call_fail(c, PyExc_TypeError, "%s: expected a number, got %R", name, object);
  return 0;
}

// The library takes a zero for a factor that was forgotten, and -0 for one that is meant.
static float factor(call *c, const char *name, PyObject *object) {
  const float value = (float)number(c, name, object);
  return value == 0 ? -0.0F : value;
}

static bool is_true(call *c, PyObject *object) {
  const int truth = c->state ? 0 : PyObject_IsTrue(object);
  if (truth < 0) c->state = FAILED;
  return truth > 0;
}

static int64_t integer(call *c, const char *name, PyObject *object, int64_t limit) {
  const long long value = c->state ? 0 : PyLong_AsLongLong(object);
  const bool failed = value == -1 && PyErr_Occurred(), wrong_type = failed && PyErr_ExceptionMatches(PyExc_TypeError);
  if (failed) PyErr_Clear();
  if (wrong_type) call_fail(c, PyExc_TypeError, "%s: expected an integer, got %R", name, object);
  if (value < 0 || value > limit)
    call_fail(c, PyExc_ValueError, "%s: expected an integer from 0 to %lld, got %R", name, (long long)limit, object);
  return c->state ? 0 : value;
}

static uint32_t flags_from(call *c, PyObject *flags) { return (uint32_t)integer(c, "flags", flags, UINT32_MAX); }

// From the tuple that ffnkit._activation.encode makes, which torch's dispatcher passes on as a list.
static void read_gate(call *c, PyObject *fields, ffn_activation *activation, ffn_rounding *rounding) {
  double values[7] = {0};
  const bool is_list = PyList_Check(fields);
  if (!(is_list ? PyList_Size(fields) == 7 : PyTuple_Check(fields) && PyTuple_Size(fields) == 7))
    call_fail(c, PyExc_TypeError, "activation: expected 7 numbers");
  for (int i = 0; i < 7 && !c->state; i++)
    values[i] = number(c, "activation", (is_list ? PyList_GetItem : PyTuple_GetItem)(fields, i));
  *activation = (ffn_activation){(int32_t)values[0], (float)values[1], (float)values[2],
                                 (float)values[3],   (float)values[4], (float)values[5]};
  *rounding = (ffn_rounding)values[6];
}

#define DEFINE_RUNNER(name)                                                                   \
  static ffn_status run_##name(const ffn_context *context, const void *args, size_t *bytes) { \
    return bytes ? ffn_##name##_workspace(context, args, bytes) : ffn_##name(context, args);  \
  }
DEFINE_RUNNER(linear)
DEFINE_RUNNER(gated_linear)
DEFINE_RUNNER(mlp)
DEFINE_RUNNER(gemm)
DEFINE_RUNNER(act_and_mul)
DEFINE_RUNNER(grouped_linear)
DEFINE_RUNNER(route)
DEFINE_RUNNER(moe)
DEFINE_RUNNER(hadamard)

static int64_t rows_of(const ffn_weight *weight) { return weight ? weight->rows : 0; }

static PyObject *linear(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 6)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_linear_args args = {.size = sizeof args};
  call_rows(&c, x, &args.x);
  args.weight = call_weight(&c, "weight", argv[1]);
  args.bias = call_bias(&c, "bias", argv[2]);
  call_output(&c, argv[5], x, rows_of(args.weight), (ffn_dtype)number(&c, "out_dtype", argv[3]), NULL, &args.out);
  return call_finish(&c, run_linear, &args, flags_from(&c, argv[4]));
}

static PyObject *gated_linear(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 8)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_gated_linear_args args = {.size = sizeof args};
  call_rows(&c, x, &args.x);
  args.gate = call_weight(&c, "gate", argv[1]);
  args.up = call_weight(&c, "up", argv[2]);
  args.gate_bias = call_bias(&c, "gate_bias", argv[3]);
  args.up_bias = call_bias(&c, "up_bias", argv[4]);
  read_gate(&c, argv[5], &args.activation, &args.rounding);
  call_output(&c, argv[7], x, rows_of(args.gate), 0, NULL, &args.out);
  return call_finish(&c, run_gated_linear, &args, flags_from(&c, argv[6]));
}

static PyObject *mlp(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 10)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_mlp_args args = {.size = sizeof args};
  call_rows(&c, x, &args.x);
  args.gate = call_weight(&c, "gate", argv[1]);
  args.up = call_weight(&c, "up", argv[2]);
  args.down = call_weight(&c, "down", argv[3]);
  args.gate_bias = call_bias(&c, "gate_bias", argv[4]);
  args.up_bias = call_bias(&c, "up_bias", argv[5]);
  args.down_bias = call_bias(&c, "down_bias", argv[6]);
  read_gate(&c, argv[7], &args.activation, &args.rounding);
  call_output(&c, argv[9], x, rows_of(args.down), 0, NULL, &args.out);
  return call_finish(&c, run_mlp, &args, flags_from(&c, argv[8]));
}

// A transposed matrix is used where it lies, with `flag` set in the arguments.
static void gemm_operand(call *c, const tensor *t, ffn_gemm_args *args, uint32_t flag, ffn_matrix *matrix) {
  if (t && t->dimensions == 2 && t->strides[0] == 1 && t->strides[1] != 1 && t->shape[1] != 1) {
    args->transpose |= flag;
    *matrix = (ffn_matrix){t->data, t->dtype, 0, t->shape[1], t->shape[0], t->strides[1]};
  } else {
    call_rows(c, t, matrix);
  }
}

static PyObject *gemm(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 8)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *a = call_tensor(&c, "a", argv[0], 0), *b = call_tensor(&c, "b", argv[1], 2);
  const tensor *addend = argv[2] == Py_None ? NULL : call_tensor(&c, "c", argv[2], a ? a->dimensions : 0);
  ffn_gemm_args args = {
      .size = sizeof args, .alpha = factor(&c, "alpha", argv[3]), .beta = (float)number(&c, "beta", argv[4])};
  if (a && b && a->shape[a->dimensions - 1] != b->shape[0])
    call_fail(&c, PyExc_ValueError, "b: expected %lld rows, to match the columns of a, got %lld",
              (long long)a->shape[a->dimensions - 1], (long long)b->shape[0]);
  for (int i = 0; a && b && addend && i < a->dimensions; i++) {
    const int64_t expected = i == a->dimensions - 1 ? b->shape[1] : a->shape[i];
    if (addend->shape[i] != expected)
      call_fail(&c, PyExc_ValueError, "c: expected size %lld in dimension %d, got %lld", (long long)expected, i,
                (long long)addend->shape[i]);
  }
  if (args.beta != 0 && !addend) call_fail(&c, PyExc_ValueError, "c: expected a tensor, since beta is not 0, got None");
  gemm_operand(&c, a, &args, FFN_TRANSPOSE_A, &args.a);
  gemm_operand(&c, b, &args, FFN_TRANSPOSE_B, &args.b);
  if (args.beta != 0) call_rows(&c, addend, &args.c);
  call_output(&c, argv[7], a, b ? b->shape[1] : 0, (ffn_dtype)number(&c, "out_dtype", argv[5]), addend, &args.out);
  return call_finish(&c, run_gemm, &args, flags_from(&c, argv[6]));
}

static PyObject *act_and_mul(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 4)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_act_and_mul_args args = {.size = sizeof args};
  call_rows(&c, x, &args.x);
  read_gate(&c, argv[1], &args.activation, &args.rounding);
  args.interleaved = is_true(&c, argv[2]);
  call_output(&c, argv[3], x, args.x.columns / 2, 0, NULL, &args.out);
  return call_finish(&c, run_act_and_mul, &args, 0);
}

static PyObject *grouped_linear(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 7)) return NULL;
  call c;
  call_begin(&c, self);
  c.keeps_output = true;
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_grouped_linear_args args = {.size = sizeof args};
  call_rows(&c, x, &args.x);
  args.weight = call_expert_weight(&c, "weight", argv[1]);
  call_rows(&c, call_indices(&c, "offsets", argv[2], 1), &args.offsets);
  if (argv[3] != Py_None) call_rows(&c, call_indices(&c, "counts", argv[3], 1), &args.counts);
  args.bias = call_expert_bias(&c, "bias", argv[4]);
  call_output(&c, argv[6], x, rows_of(args.weight), 0, NULL, &args.out);
  return call_finish(&c, run_grouped_linear, &args, flags_from(&c, argv[5]));
}

static PyObject *route(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 9)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *logits = call_tensor(&c, "logits", argv[0], 0);
  ffn_route_args args = {.size = sizeof args};
  call_rows(&c, logits, &args.logits);
  const int64_t top_k = integer(&c, "top_k", argv[1], FFN_MAX_EXPERTS);
  args.scoring = (int32_t)integer(&c, "scoring", argv[2], INT32_MAX);
  args.renormalize = is_true(&c, argv[3]);
  args.bias = call_bias(&c, "bias", argv[4]);
  args.groups = (int32_t)integer(&c, "groups", argv[5], FFN_MAX_EXPERTS);
  args.top_groups = (int32_t)integer(&c, "top_groups", argv[6], FFN_MAX_EXPERTS);
  args.group_scoring = (int32_t)integer(&c, "group_scoring", argv[7], INT32_MAX);
  args.scale = factor(&c, "scale", argv[8]);
  call_output(&c, Py_None, logits, top_k, FFN_FLOAT32, NULL, &args.weights);
  call_output(&c, Py_None, logits, top_k, FFN_INT64, NULL, &args.ids);
  return call_finish(&c, run_route, &args, 0);
}

// The library sees only rows, so it would take [2, 3, k] for the choices of [3, 2] tokens.
static void rows_like(call *c, const tensor *t, const tensor *x, ffn_matrix *matrix) {
  for (int i = 0; t && t->dimensions == x->dimensions && i < t->dimensions - 1; i++)
    if (t->shape[i] != x->shape[i])
      call_fail(c, PyExc_ValueError, "%s: expected size %lld in dimension %d, like x, got %lld", t->name,
                (long long)x->shape[i], i, (long long)t->shape[i]);
  call_rows(c, t, matrix);
}

static PyObject *moe(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 12)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_moe_args args = {.size = sizeof args};
  call_rows(&c, x, &args.x);
  args.gate = call_expert_weight(&c, "gate", argv[1]);
  args.up = call_expert_weight(&c, "up", argv[2]);
  args.down = call_expert_weight(&c, "down", argv[3]);
  rows_like(&c, call_indices(&c, "ids", argv[4], 0), x, &args.ids);
  rows_like(&c, call_tensor(&c, "weights", argv[5], 0), x, &args.weights);
  args.gate_bias = call_expert_bias(&c, "gate_bias", argv[6]);
  args.up_bias = call_expert_bias(&c, "up_bias", argv[7]);
  args.down_bias = call_expert_bias(&c, "down_bias", argv[8]);
  read_gate(&c, argv[9], &args.activation, &args.rounding);
  call_output(&c, argv[11], x, rows_of(args.down), 0, NULL, &args.out);
  return call_finish(&c, run_moe, &args, flags_from(&c, argv[10]));
}

static PyObject *hadamard(PyObject *self, PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 8)) return NULL;
  call c;
  call_begin(&c, self);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_hadamard_args args = {.size = sizeof args};
  call_rows(&c, x, &args.x);
  args.scale = factor(&c, "scale", argv[1]);
  args.family = (int32_t)integer(&c, "family", argv[2], INT32_MAX);
  args.order = integer(&c, "order", argv[3], INT64_MAX);
  if (argv[4] != Py_None) args.matrix = call_weight(&c, "matrix", argv[4]);
  args.block = integer(&c, "block", argv[5], INT64_MAX);
  args.transpose = is_true(&c, argv[6]);
  call_output(&c, argv[7], x, args.x.columns, 0, x, &args.out);
  return call_finish(&c, run_hadamard, &args, 0);
}

static PyObject *describe_device(PyObject *Py_UNUSED(module), PyObject *arguments) {
  ffn_context context = {.size = sizeof context};
  ffn_device_info info = {.size = sizeof info};
  if (!PyArg_ParseTuple(arguments, "ii", &context.device, &context.device_index)) return NULL;
  if (ffn_describe_device(&context, &info)) return PyErr_Format(PyExc_RuntimeError, "%s", ffn_last_error());
  return Py_BuildValue("ssL", info.name, ffn_tier_name(info.tier), (long long)info.cores);
}

#define OPERATION(name) \
  { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }
static PyMethodDef operations[] = {
    OPERATION(linear),         OPERATION(gated_linear), OPERATION(mlp), OPERATION(gemm),     OPERATION(act_and_mul),
    OPERATION(grouped_linear), OPERATION(route),        OPERATION(moe), OPERATION(hadamard),
};

// Adds a dictionary of the operations. Each passes `dispatched` to call_begin.
static bool add_operations(PyObject *module, const char *name, PyObject *dispatched) {
  PyObject *table = PyDict_New();
  bool added = table && PyModule_AddObjectRef(module, name, table) == 0;
  for (size_t i = 0; added && i < sizeof operations / sizeof *operations; i++) {
    PyObject *function = PyCFunction_New(&operations[i], dispatched);
    added = function && PyDict_SetItemString(table, operations[i].ml_name, function) == 0;
    Py_XDECREF(function);
  }
  Py_XDECREF(table);
  return added;
}

static bool fill(PyObject *module) {
  return add_operations(module, "direct", Py_False) && add_operations(module, "kernels", Py_True) &&
         PyModule_AddStringConstant(module, "version", ffn_version()) == 0 &&
         PyModule_AddStringConstant(module, "build", ffn_build_description()) == 0 &&
         PyModule_AddIntMacro(module, FFN_MAX_EXPERTS) == 0;
}

PyMODINIT_FUNC PyInit__native(void) {
  static PyMethodDef methods[] = {{"describe_device", describe_device, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ffnkit._native", .m_size = -1,
                                   .m_methods = methods};
  PyObject *module = frameworks_init() ? PyModule_Create(&definition) : NULL;
  if (module && !fill(module)) Py_CLEAR(module);
  return module;
}
