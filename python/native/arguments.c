#include "arguments.h"

#include "packed.h"

static double number(call *c, const char *name, PyObject *object) {
  const double value = c->state ? 0 : PyFloat_AsDouble(object);
  if (value != -1 || !PyErr_Occurred()) return value;
  PyErr_Clear();
  call_fail(c, PyExc_TypeError, "%s: expected a number, got %R", name, object);
  return 0;
}

// The library takes a zero for a factor that was forgotten, and -0 for one that is meant.
static float meant(float factor) { return factor == 0 ? -0.0F : factor; }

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

// From a tuple that Python has encoded, which torch's dispatcher passes on as a list.
static void read_numbers(call *c, const char *name, PyObject *fields, int count, double *numbers) {
  const bool is_list = PyList_Check(fields);
  if (!(is_list ? PyList_Size(fields) == count : PyTuple_Check(fields) && PyTuple_Size(fields) == count))
    call_fail(c, PyExc_TypeError, "%s: expected %d numbers", name, count);
  for (int i = 0; i < count && !c->state; i++)
    numbers[i] = number(c, name, (is_list ? PyList_GetItem : PyTuple_GetItem)(fields, i));
}

static const ffn_norm *read_norm(call *c, PyObject *fields, ffn_norm *norm) {
  double numbers[3] = {0};
  read_numbers(c, "norm", fields, 3, numbers);
  norm->size = sizeof *norm;
  norm->kind = (int32_t)numbers[0];
  norm->epsilon = meant((float)numbers[1]);
  norm->offset = (float)numbers[2];
  return norm;
}

static const ffn_activation *read_gate(call *c, PyObject *fields, ffn_activation *activation, ffn_rounding *rounding) {
  double numbers[7] = {0};
  read_numbers(c, "activation", fields, 7, numbers);
  *activation = (ffn_activation){(int32_t)numbers[0], (float)numbers[1], (float)numbers[2],
                                 (float)numbers[3],   (float)numbers[4], (float)numbers[5]};
  *rounding = (ffn_rounding)numbers[6];
  return activation;
}

// The library sees only rows, so it would take [2, 3, k] for the choices of [3, 2] tokens.
static void rows_like(call *c, const tensor *t, const tensor *x, ffn_matrix *matrix) {
  for (int i = 0; t && t->dimensions == x->dimensions && i < t->dimensions - 1; i++)
    if (t->shape[i] != x->shape[i])
      call_fail(c, PyExc_ValueError, "%s: expected size %lld in dimension %d, like x, got %lld", t->name,
                (long long)x->shape[i], i, (long long)t->shape[i]);
  call_rows(c, t, matrix);
}

static void read_residual(call *c, PyObject *object, ffn_matrix *matrix) {
  const tensor *residual = call_tensor(c, "residual", object, c->tensors[0].dimensions);
  call_allow_in_place(c, residual);
  rows_like(c, residual, c->tensors, matrix);
}

static const ffn_weight *any_weight(call *c, const char *name, PyObject *object, int dimensions) {
  return (is_packed(object) ? call_packed : call_weight)(c, name, object, dimensions);
}

void read_argument(call *c, const argument *described, PyObject *object, values *into) {
  const char *name = described->name;
  void *field = (char *)into + described->offset;
  const ffn_weight **weight = field;
  const tensor **view = field;
  int32_t *code = field;
  const bool given = object != Py_None;
  switch (described->kind) {
    case ROWS: call_rows(c, call_tensor(c, name, object, 0), field); break;
    case TOKEN_ROWS: rows_like(c, call_tensor(c, name, object, 0), c->tensors, field); break;
    case TOKEN_INDICES: rows_like(c, call_indices(c, name, object, 0), c->tensors, field); break;
    case RESIDUAL:
      if (given) read_residual(c, object, field);
      break;
    case INDICES: call_rows(c, call_indices(c, name, object, 1), field); break;
    case MAYBE_INDICES:
      if (given) call_rows(c, call_indices(c, name, object, 1), field);
      break;
    case TENSOR: *view = call_tensor(c, name, object, 0); break;
    case MAYBE_TENSOR: *view = given ? call_tensor(c, name, object, 0) : NULL; break;
    case WEIGHT: *weight = any_weight(c, name, object, 2); break;
    case PACKED: *weight = call_packed(c, name, object, 0); break;
    case GATE_WEIGHT:
    case MAYBE_WEIGHT: *weight = given ? any_weight(c, name, object, 2) : NULL; break;
    case EXPERT_GATE_WEIGHT:
    case MAYBE_EXPERT_WEIGHT: *weight = given ? any_weight(c, name, object, 3) : NULL; break;
    case MAYBE_MATRIX: *weight = given ? call_weight(c, name, object, 2) : NULL; break;
    case BIAS: *weight = call_bias(c, name, object); break;
    case EXPERT_WEIGHT: *weight = any_weight(c, name, object, 3); break;
    case EXPERT_BIAS: *weight = call_expert_bias(c, name, object); break;
    case GATE: read_gate(c, object, field, &into->rounding); break;
    case MAYBE_GATE:
      if (given) *(const ffn_activation **)field = read_gate(c, object, &into->activation, &into->rounding);
      break;
    case NORM:
      if (given) *(const ffn_norm **)field = read_norm(c, object, &into->norm);
      break;
    case NUMBER: *(float *)field = (float)number(c, name, object); break;
    case FACTOR: *(float *)field = meant((float)number(c, name, object)); break;
    case TRUTH: *code = is_true(c, object); break;
    case CODE: *code = (int32_t)integer(c, name, object, INT32_MAX); break;
    case EXPERTS: *code = (int32_t)integer(c, name, object, FFN_MAX_EXPERTS); break;
    case LENGTH: *(int64_t *)field = integer(c, name, object, INT64_MAX); break;
  }
}

const char *schema_type(argument_kind kind) {
#define KIND_TYPE(NAME, type) type,
  static const char *const types[] = {ARGUMENT_KINDS(KIND_TYPE)};
  return types[kind];
}
