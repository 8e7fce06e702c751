// Reads and checks a call's tensors. finish.c runs it.
#include "call.h"

#include <string.h>

#include "overlap.h"

void call_begin(call *c, bool dispatched) {
  c->state = VIEWED;
  c->dispatched = dispatched;
  c->count = c->output_count = c->owned_count = c->weight_count = 0;
  c->may_be_output = 0;
  c->wants_gradients = c->keeps_output = c->has_copies = false;
}

void call_fail(call *c, PyObject *exception, const char *format, ...) {
  if (c->state) return;
  va_list values;
  va_start(values, format);
  PyErr_FormatV(exception, format, values);
  va_end(values);
  c->state = FAILED;
}

PyObject *call_keep(call *c, PyObject *object) {
  if (object)
    c->owned[c->owned_count++] = object;
  else
    c->state = FAILED;
  return object;
}

static const char *framework_name(const tensor *t) {
  return t->framework.is_torch ? "a torch tensor" : "a NumPy array";
}

static const char *device_name(const tensor *t, char text[16]) {
  PyOS_snprintf(text, 16, t->device == FFN_DEVICE_GPU ? "cuda:%d" : "cpu", t->device_index);
  return text;
}

static view_result check_thread(call *c) {
  const int watched = torch_is_watched();
  if (watched) return watched < 0 ? FAILED : OPAQUE;
  const int wanted = torch_wants_gradients();
  c->wants_gradients = wanted;
  return wanted < 0 ? FAILED : VIEWED;
}

// What torch's dispatcher would do for this tensor before it reached a kernel must come to nothing.
static view_result may_skip_dispatcher(call *c, const tensor *t, void *implementation) {
  if (t->framework.intercepts) return OPAQUE;
  const view_result state = t == c->tensors ? check_thread(c) : VIEWED;
  if (state || !c->wants_gradients) return state;
  const int required = torch_requires_grad(t->object, implementation);
  return required < 0 ? FAILED : required ? OPAQUE : VIEWED;
}

void call_expect_dimensions(call *c, const tensor *t, int dimensions) {
  if (dimensions ? t->dimensions == dimensions : t->dimensions > 0) return;
  call_fail(c, PyExc_ValueError, "%s: expected %s%d dimension%s, got %d", t->name, dimensions ? "" : "at least ",
            dimensions ? dimensions : 1, dimensions > 1 ? "s" : "", t->dimensions);
}

static const tensor *view(call *c, const char *name, PyObject *object, contents holds, int dimensions) {
  if (c->state) return NULL;
  const tensor *first = &c->tensors[0];
  c->awaits_copy[c->count] = NULL;
  tensor *t = &c->tensors[c->count++];
  t->object = object;
  t->name = name;
  t->holds = holds;
  if (!framework_of(object, name, &t->framework)) c->state = FAILED;
  if (!c->state && t->framework.is_torch != first->framework.is_torch)
    call_fail(c, PyExc_TypeError, "%s: expected %s, like %s, got %s", name, framework_name(first), first->name,
              framework_name(t));
  void *implementation = !c->state && t->framework.is_torch ? torch_implementation_of(object) : NULL;
  if (!c->state && t->framework.is_torch && !c->dispatched) c->state = may_skip_dispatcher(c, t, implementation);
  if (!c->state) c->state = tensor_view(t, implementation);
  if (c->state) return NULL;

  char expected[16], got[16];
  if (t->device != first->device || t->device_index != first->device_index)
    call_fail(c, PyExc_ValueError, "%s: expected device %s, like %s, got %s", name, device_name(first, expected),
              first->name, device_name(t, got));
  call_expect_dimensions(c, t, dimensions);
  return c->state ? NULL : t;
}

const tensor *call_tensor(call *c, const char *name, PyObject *object, int dimensions) {
  return view(c, name, object, HOLDS_FLOATS, dimensions);
}

const tensor *call_indices(call *c, const char *name, PyObject *object, int dimensions) {
  return view(c, name, object, HOLDS_INDICES, dimensions);
}

const tensor *call_part(call *c, const char *name, const char *suffix, PyObject *object, int dimensions) {
  char *whole_name = c->part_names[c->count];
  stpcpy(stpcpy(whole_name, name), suffix);  // both are our own; printing them would take longer than the view
  return view(c, whole_name, object, HOLDS_PART, dimensions);
}

void call_rows(call *c, const tensor *t, ffn_matrix *matrix) {
  if (c->state || tensor_as_matrix(t, matrix)) return;
  *matrix = ffn_dense_matrix(NULL, t->dtype, matrix->rows, matrix->columns);
  c->awaits_copy[t - c->tensors] = matrix;
  c->has_copies = true;
}

// `first` is the dimension of the rows: 1 if one of experts comes before it.
static const ffn_weight *weight_from(call *c, const tensor *t, int first) {
  if (!t) return NULL;
  ffn_weight *weight = &c->weights[c->weight_count++];
  const bool has_columns = t->dimensions == first + 2;
  *weight = ffn_dense_weight(t->data, t->dtype, t->shape[first], has_columns ? t->shape[first + 1] : 1);
  weight->row_stride = t->strides[first];
  if (has_columns) weight->column_stride = t->strides[first + 1];
  if (first) weight->experts = t->shape[0], weight->expert_stride = t->strides[0];
  if (weight->experts == 0)  // which the library would take for one
    call_fail(c, PyExc_ValueError, "%s: expected at least 1 expert, got 0", t->name);
  return weight;
}

const ffn_weight *call_weight(call *c, const char *name, PyObject *object, int dimensions) {
  return weight_from(c, call_tensor(c, name, object, dimensions), dimensions - 2);
}

const ffn_weight *call_bias(call *c, const char *name, PyObject *object) {
  return object == Py_None ? NULL : weight_from(c, call_tensor(c, name, object, 1), 0);
}

const ffn_weight *call_expert_bias(call *c, const char *name, PyObject *object) {
  return object == Py_None ? NULL : weight_from(c, call_tensor(c, name, object, 2), 1);
}

static bool same_view(const tensor *a, const tensor *b) {
  bool same = a->data == b->data && a->dtype == b->dtype && a->dimensions == b->dimensions;
  for (int i = 0; same && i < a->dimensions; i++)
    same = a->shape[i] == b->shape[i] && (a->shape[i] == 1 || a->strides[i] == b->strides[i]);
  return same;
}

static void check_given_output(call *c, const tensor *out, const tensor *like, const ffn_matrix *expected) {
  const int last = like->dimensions - 1;
  if (out->dimensions != like->dimensions || out->shape[last] != expected->columns ||
      memcmp(out->shape, like->shape, (size_t)last * sizeof *like->shape) != 0) {
    PyObject *wanted = shape_tuple(like->shape, last, expected->columns);
    PyObject *got = shape_tuple(out->shape, out->dimensions - 1, out->shape[out->dimensions - 1]);
    if (!wanted || !got) c->state = FAILED;
    call_fail(c, PyExc_ValueError, "out: expected shape %S, got %S", wanted, got);
    Py_XDECREF(wanted);
    Py_XDECREF(got);
  }
  if (out->dtype != expected->dtype)
    call_fail(c, PyExc_TypeError, "out: expected dtype %s, got %s", ffn_dtype_name(expected->dtype, NULL),
              ffn_dtype_name(out->dtype, NULL));
  if (!out->writable) call_fail(c, PyExc_ValueError, "out: expected a writable array, got a read-only one");
  if (tensor_overlaps_itself(out))
    call_fail(c, PyExc_ValueError, "out: expected elements that do not share memory, got an expanded view");
}

void call_allow_in_place(call *c, const tensor *t) {
  if (t) c->may_be_output |= UINT64_C(1) << (t - c->tensors);
}

void call_output(call *c, PyObject *out, const tensor *like, int64_t columns, ffn_dtype dtype, ffn_matrix *matrix) {
  if (c->state) return;
  ffn_matrix rows;
  tensor_as_matrix(like, &rows);
  *matrix = ffn_dense_matrix(NULL, dtype ? dtype : like->dtype, rows.rows, columns);
  output *o = &c->outputs[c->output_count++];
  *o = (output){.matrix = matrix, .like = like};
  const tensor *t = out == Py_None ? NULL : call_tensor(c, "out", out, 0);
  if (!t) return;

  o->given = out;
  check_given_output(c, t, like, matrix);
  if (tensor_as_matrix(t, &rows)) {
    o->written = out;
    *matrix = rows;
  }
  // The library checks for overlap only among what it is given. A copy makes it harmless, but it is refused all the
  // same, so that whether a call works does not depend on its strides.
  for (const tensor *input = c->tensors; (c->has_copies || !o->written) && input < t; input++)
    if (tensors_overlap(t, input) && !(c->may_be_output >> (input - c->tensors) & 1 && same_view(t, input)))
      call_fail(c, PyExc_ValueError, "out: expected memory of its own, but it overlaps %s", input->name);
}
