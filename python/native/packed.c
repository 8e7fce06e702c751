// Python has checked the arrays once, but they may have changed since, and an operator may be given anything. So each
// call checks again that they hold all that the library will read.
#include "packed.h"

// These two follow ffnkit._packed.
enum { DATA, SCALES, ZEROS, ORDER, TENSOR_SCALE, PERMUTATION };
enum { CODE, EXPERTS, ROWS, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, FIRST_ROW, ROW_STEP, LAYOUT_FIELDS };

typedef struct {
  call *c;
  const char *name;
  const tensor *parts[PACKED_PARTS];  // NULL if absent
  ffn_weight weight;
  int64_t stored_rows;  // up to the last that is read
} reading;

static PyTypeObject *packed_type;

PyObject *set_packed_type(PyObject *Py_UNUSED(module), PyObject *type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a class, got %R", type);
  packed_type = (PyTypeObject *)Py_NewRef(type);
  return Py_NewRef(Py_None);
}

bool is_packed(PyObject *object) { return packed_type && PyObject_TypeCheck(object, packed_type); }

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The call keeps it, since another thread may replace the attribute while the library runs.
static PyObject *tuple_in(const reading *r, PyObject *object, PyObject *attribute, Py_ssize_t length) {
  PyObject *tuple = r->c->state ? NULL : call_keep(r->c, PyObject_GetAttr(object, attribute));
  if (tuple && (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != length))
    call_fail(r->c, PyExc_TypeError, "%s.%U: expected a tuple of %zd", r->name, attribute, length);
  return r->c->state ? NULL : tuple;
}

static void read_layout(reading *r, PyObject *layout) {
  int64_t fields[LAYOUT_FIELDS];
  for (int i = 0; i < LAYOUT_FIELDS; i++) {
    fields[i] = PyLong_AsLongLong(PyTuple_GetItem(layout, i));
    const bool may_be_zero = i != BLOCK_ROWS && i != BLOCK_COLUMNS && i != ROW_STEP;
    if (fields[i] >= !may_be_zero && fields[i] <= INT32_MAX) continue;
    PyErr_Clear();
    call_fail(r->c, PyExc_ValueError, "%s: expected sizes from 0 to 2^31 - 1, got the layout %R", r->name, layout);
    return;
  }
  r->weight = ffn_packed_weight(NULL, (ffn_dtype)fields[CODE], fields[EXPERTS], fields[ROWS], fields[COLUMNS]);
  r->weight.block_rows = fields[BLOCK_ROWS];
  r->weight.block_columns = fields[BLOCK_COLUMNS];
  r->weight.first_row = fields[FIRST_ROW];
  r->weight.row_step = fields[ROW_STEP];
  r->stored_rows = fields[ROWS] ? fields[FIRST_ROW] + (fields[ROWS] - 1) * fields[ROW_STEP] + 1 : 0;
}

static void view_parts(reading *r, PyObject *parts) {
  static const char *const suffixes[PACKED_PARTS] = {".data",  ".scales",       ".zeros",
                                                     ".order", ".tensor_scale", ".permutation"};
  for (int i = 0; i < PACKED_PARTS; i++) {
    PyObject *part = PyTuple_GetItem(parts, i);
    const int dimensions = (r->weight.experts > 0) + (i <= ZEROS ? 2 : 1);
    r->parts[i] = part == Py_None && i != DATA ? NULL : call_part(r->c, r->name, suffixes[i], part, dimensions);
  }
}

static void expect_size(const reading *r, const tensor *t, int dimension, int64_t least) {
  if (t->shape[dimension] < least)
    call_fail(r->c, PyExc_ValueError, "%s: expected size %lld in dimension %d, got %lld", t->name, (long long)least,
              dimension, (long long)t->shape[dimension]);
}

// A part of which the library reads `rows` by `columns` for each expert. A list has no dimension for its one row.
static ffn_array array_of(const reading *r, int part, int64_t rows, int64_t columns) {
  const tensor *t = r->parts[part];
  if (!t) return (ffn_array){0};
  const int last = t->dimensions - 1;
  ffn_array array = {.data = t->data, .dtype = t->dtype, .column_stride = t->strides[last]};
  expect_size(r, t, last, columns);
  if (part <= ZEROS) {
    expect_size(r, t, last - 1, rows);
    array.row_stride = t->strides[last - 1];
  }
  if (r->weight.experts) {
    expect_size(r, t, 0, r->weight.experts);
    array.expert_stride = t->strides[0];
  }
  if (array.expert_stride || array.row_stride || array.column_stride) return array;

  // The library takes three zeros for a dense array, so a stride that it has no use for is set.
  if (r->weight.experts <= 1)
    array.expert_stride = 1;
  else if (rows <= 1)
    array.row_stride = 1;
  else if (columns <= 1)
    array.column_stride = 1;
  else
    call_fail(r->c, PyExc_ValueError, "%s: expected a stride that is not 0, got one element expanded along all three",
              t->name);
  return array;
}

static bool holds_packs(const tensor *data, ffn_dtype format, ffn_pack pack) {
  if (pack.bytes == 4) return data->dtype == FFN_INT32;
  if (format == FFN_INT8) return data->dtype == FFN_INT8;
  return data->dtype == BYTES || (format == FFN_FP8 && data->dtype == FFN_FP8);
}

static void read_data(reading *r) {
  ffn_weight *w = &r->weight;
  const tensor *data = r->parts[DATA];
  ffn_pack pack = {0};
  if (w->dtype < FFN_INT4 || !ffn_dtype_name(w->dtype, &pack)) {
    call_fail(r->c, PyExc_ValueError, "%s: expected a quantised format, got the number %d", r->name, w->dtype);
    return;
  }
  if (!holds_packs(data, w->dtype, pack)) {
    call_fail(r->c, PyExc_TypeError, "%s: expected the dtype of the format %s", data->name,
              ffn_dtype_name(w->dtype, NULL));
    return;
  }
  const int64_t bytes = element_bytes(data->dtype), pack_elements = pack.bytes / bytes;
  const ffn_array array =
      array_of(r, DATA, ceil_div(r->stored_rows, pack.rows), ceil_div(w->columns, pack.columns) * pack_elements);
  if (pack_elements > 1 && array.column_stride != 1 && !tensor_is_empty(data))
    call_fail(r->c, PyExc_ValueError, "%s: expected rows whose bytes have no gaps", data->name);
  w->data = array.data;
  w->expert_stride = array.expert_stride * bytes;
  w->row_stride = array.row_stride * bytes;
  w->column_stride = array.column_stride * pack.bytes;
}

static int64_t rows_under_a_zero(const ffn_weight *w, const tensor *zeros) {
  if (!zeros || zeros->dtype != FFN_INT32) return w->block_rows;
  return w->dtype == FFN_INT8 || w->dtype == FFN_INT8_PACKED ? 4 : 8;
}

// The library checks their dtypes, and which of them the format has.
static void read_other_parts(reading *r) {
  ffn_weight *w = &r->weight;
  const tensor *scales = r->parts[SCALES];
  w->groups =
      r->parts[ORDER] && scales ? scales->shape[scales->dimensions - 1] : ceil_div(w->columns, w->block_columns);
  w->scales = array_of(r, SCALES, ceil_div(r->stored_rows, w->block_rows), w->groups);
  if (scales && scales->dtype == BYTES) w->scales.dtype = w->dtype == FFN_NVFP4 ? FFN_FP8 : FFN_E8M0;
  w->zeros = array_of(r, ZEROS, ceil_div(r->stored_rows, rows_under_a_zero(w, r->parts[ZEROS])), w->groups);
  w->order = array_of(r, ORDER, 1, w->columns);
  w->tensor_scale = array_of(r, TENSOR_SCALE, 1, 1);
  w->permutation = array_of(r, PERMUTATION, 1, w->columns);
}

const ffn_weight *call_packed(call *c, const char *name, PyObject *object, int dimensions) {
  reading r = {.c = c, .name = name};
  PyObject *layout = tuple_in(&r, object, names.layout, LAYOUT_FIELDS);
  PyObject *parts = tuple_in(&r, object, names.parts, PACKED_PARTS);
  if (!c->state) read_layout(&r, layout);
  const int got = r.weight.experts ? 3 : 2;
  if (dimensions && dimensions != got)
    call_fail(c, PyExc_ValueError, "%s: expected %d dimensions, got %d", name, dimensions, got);
  if (!c->state) view_parts(&r, parts);
  if (!c->state) read_data(&r);
  if (!c->state) read_other_parts(&r);
  if (c->state) return NULL;
  ffn_weight *weight = &c->weights[c->weight_count++];
  *weight = r.weight;
  return weight;
}
