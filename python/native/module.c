// ffnkit._native: the operations, with positional arguments in the order of _native.pyi.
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

static bool is_true(call *c, PyObject *object) {
  const int truth = c->state ? 0 : PyObject_IsTrue(object);
  if (truth < 0) c->state = FAILED;
  return truth > 0;
}

static uint32_t flags_from(call *c, PyObject *constant_weights) {
  return is_true(c, constant_weights) ? FFN_CONSTANT_WEIGHTS : 0;
}

// From the tuple that ffnkit._activation.encode makes.
static void read_gate(call *c, PyObject *tuple, ffn_activation *activation, ffn_rounding *rounding) {
  double values[7] = {0};
  if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != 7)
    call_fail(c, PyExc_TypeError, "activation: expected a tuple of 7 numbers");
  for (int i = 0; i < 7 && !c->state; i++) values[i] = number(c, "activation", PyTuple_GetItem(tuple, i));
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

static int64_t rows_of(const ffn_weight *weight) { return weight ? weight->rows : 0; }

static PyObject *linear(PyObject *Py_UNUSED(module), PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 6)) return NULL;
  call c;
  call_begin(&c);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_linear_args args = {.size = sizeof args, .x = call_rows(&c, x)};
  args.weight = call_weight(&c, "weight", argv[1]);
  args.bias = call_bias(&c, "bias", argv[2]);
  args.out = call_output(&c, argv[5], x, rows_of(args.weight), (ffn_dtype)number(&c, "out_dtype", argv[3]), NULL);
  return call_finish(&c, run_linear, &args, flags_from(&c, argv[4]));
}

static PyObject *gated_linear(PyObject *Py_UNUSED(module), PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 8)) return NULL;
  call c;
  call_begin(&c);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_gated_linear_args args = {.size = sizeof args, .x = call_rows(&c, x)};
  args.gate = call_weight(&c, "gate", argv[1]);
  args.up = call_weight(&c, "up", argv[2]);
  args.gate_bias = call_bias(&c, "gate_bias", argv[3]);
  args.up_bias = call_bias(&c, "up_bias", argv[4]);
  read_gate(&c, argv[5], &args.activation, &args.rounding);
  args.out = call_output(&c, argv[7], x, rows_of(args.gate), 0, NULL);
  return call_finish(&c, run_gated_linear, &args, flags_from(&c, argv[6]));
}

static PyObject *mlp(PyObject *Py_UNUSED(module), PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 10)) return NULL;
  call c;
  call_begin(&c);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_mlp_args args = {.size = sizeof args, .x = call_rows(&c, x)};
  args.gate = call_weight(&c, "gate", argv[1]);
  args.up = call_weight(&c, "up", argv[2]);
  args.down = call_weight(&c, "down", argv[3]);
  args.gate_bias = call_bias(&c, "gate_bias", argv[4]);
  args.up_bias = call_bias(&c, "up_bias", argv[5]);
  args.down_bias = call_bias(&c, "down_bias", argv[6]);
  read_gate(&c, argv[7], &args.activation, &args.rounding);
  args.out = call_output(&c, argv[9], x, rows_of(args.down), 0, NULL);
  return call_finish(&c, run_mlp, &args, flags_from(&c, argv[8]));
}

// A transposed matrix is used where it lies, with `flag` set in the arguments.
static ffn_matrix gemm_operand(call *c, const tensor *t, ffn_gemm_args *args, uint32_t flag) {
  if (!t || t->dimensions != 2 || t->strides[0] != 1 || t->strides[1] == 1 || t->shape[1] == 1) return call_rows(c, t);
  args->transpose |= flag;
  return (ffn_matrix){t->data, t->dtype, 0, t->shape[1], t->shape[0], t->strides[1]};
}

static PyObject *gemm(PyObject *Py_UNUSED(module), PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 8)) return NULL;
  call c;
  call_begin(&c);
  const tensor *a = call_tensor(&c, "a", argv[0], 0), *b = call_tensor(&c, "b", argv[1], 2);
  const tensor *addend = argv[2] == Py_None ? NULL : call_tensor(&c, "c", argv[2], a ? a->dimensions : 0);
  ffn_gemm_args args = {
      .size = sizeof args, .alpha = (float)number(&c, "alpha", argv[3]), .beta = (float)number(&c, "beta", argv[4])};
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
  args.a = gemm_operand(&c, a, &args, FFN_TRANSPOSE_A);
  args.b = gemm_operand(&c, b, &args, FFN_TRANSPOSE_B);
  if (args.beta != 0) args.c = call_rows(&c, addend);
  args.out = call_output(&c, argv[7], a, b ? b->shape[1] : 0, (ffn_dtype)number(&c, "out_dtype", argv[5]), addend);
  return call_finish(&c, run_gemm, &args, flags_from(&c, argv[6]));
}

static PyObject *act_and_mul(PyObject *Py_UNUSED(module), PyObject *const *argv, Py_ssize_t argc) {
  if (!has_arguments(argc, 4)) return NULL;
  call c;
  call_begin(&c);
  const tensor *x = call_tensor(&c, "x", argv[0], 0);
  ffn_act_and_mul_args args = {.size = sizeof args, .x = call_rows(&c, x)};
  read_gate(&c, argv[1], &args.activation, &args.rounding);
  args.interleaved = is_true(&c, argv[2]);
  args.out = call_output(&c, argv[3], x, args.x.columns / 2, 0, NULL);
  return call_finish(&c, run_act_and_mul, &args, 0);
}

static PyObject *describe_device(PyObject *Py_UNUSED(module), PyObject *arguments) {
  ffn_context context = {.size = sizeof context};
  ffn_device_info info = {.size = sizeof info};
  if (!PyArg_ParseTuple(arguments, "ii", &context.device, &context.device_index)) return NULL;
  if (ffn_describe_device(&context, &info)) return PyErr_Format(PyExc_RuntimeError, "%s", ffn_last_error());
  return Py_BuildValue("ssL", info.name, ffn_tier_name(info.tier), (long long)info.cores);
}

#define FAST_METHOD(name) \
  { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }
static PyMethodDef methods[] = {
    FAST_METHOD(linear),   FAST_METHOD(gated_linear), FAST_METHOD(mlp),
    FAST_METHOD(gemm),     FAST_METHOD(act_and_mul),  {"describe_device", describe_device, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ffnkit._native", .m_size = -1,
                                   .m_methods = methods};
  PyObject *module = frameworks_init() ? PyModule_Create(&definition) : NULL;
  if (module && PyModule_AddStringConstant(module, "version", ffn_version())) Py_CLEAR(module);
  return module;
}
