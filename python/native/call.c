#include "call.h"

#include <string.h>

void call_begin(call *c) {
  c->state = VIEWED;
  c->count = c->owned_count = 0;
  c->given_out = c->written = NULL;
  c->differentiable = c->keeps_output = false;
}

void call_fail(call *c, PyObject *exception, const char *format, ...) {
  if (c->state) return;
  va_list values;
  va_start(values, format);
  PyErr_FormatV(exception, format, values);
  va_end(values);
  c->state = FAILED;
}

// Takes a new reference, or a failure, from a call into Python.
static PyObject *keep(call *c, PyObject *object) {
  if (object)
    c->owned[c->owned_count++] = object;
  else
    c->state = FAILED;
  return object;
}

static void discard(call *c, PyObject *object) {
  if (!object) c->state = FAILED;
  Py_XDECREF(object);
}

static const framework *framework_in(const call *c) { return &c->tensors[0].framework; }
static const char *framework_name(const tensor *t) {
  return t->framework.kind == FRAMEWORK_NUMPY ? "a NumPy array" : "a torch tensor";
}

static const char *device_name(const tensor *t, char text[16]) {
  PyOS_snprintf(text, 16, t->device == FFN_DEVICE_GPU ? "cuda:%d" : "cpu", t->device_index);
  return text;
}

static bool ask_adapter(call *c, PyObject *question) {
  PyObject *answer = c->state ? NULL : PyObject_CallMethodObjArgs(framework_in(c)->adapter, question, NULL);
  if (!c->state) discard(c, answer);
  return answer == Py_True;
}

static void check_torch_state(call *c, const char *name, const tensor *t) {
  if (t == c->tensors) {
    if (ask_adapter(c, names.is_watched)) c->state = OPAQUE;
    c->wants_gradients = ask_adapter(c, names.wants_gradients);
  }
  if (c->state || !c->wants_gradients) return;
  PyObject *required = PyObject_GetAttr(t->object, names.requires_grad);
  discard(c, required);
  if (required == Py_True && c->differentiable)
    c->state = OPAQUE;
  else if (required == Py_True)
    discard(c, PyObject_CallMethod(t->framework.adapter, "refuse_gradient", "s", name));
}

static const tensor *view(call *c, const char *name, PyObject *object, bool holds_indices) {
  if (c->state) return NULL;
  tensor *t = &c->tensors[c->count];
  t->holds_indices = holds_indices;
  c->state = tensor_view(object, name, t);
  if (c->state) return NULL;
  c->names[c->count++] = name;
  return t;
}

static const tensor *checked(call *c, const char *name, const tensor *t, int dimensions) {
  const tensor *first = &c->tensors[0];
  char expected[16], got[16];
  if (!t) return NULL;
  if (t->framework.kind != first->framework.kind)
    call_fail(c, PyExc_TypeError, "%s: expected %s, like %s, got %s", name, framework_name(first), c->names[0],
              framework_name(t));
  if (t->device != first->device || t->device_index != first->device_index)
    call_fail(c, PyExc_ValueError, "%s: expected device %s, like %s, got %s", name, device_name(first, expected),
              c->names[0], device_name(t, got));
  if (dimensions ? t->dimensions != dimensions : t->dimensions == 0)
    call_fail(c, PyExc_ValueError, "%s: expected %s%d dimension%s, got %d", name, dimensions ? "" : "at least ",
              dimensions ? dimensions : 1, dimensions > 1 ? "s" : "", t->dimensions);
  if (first->framework.kind == FRAMEWORK_TORCH) check_torch_state(c, name, t);
  return c->state ? NULL : t;
}

const tensor *call_tensor(call *c, const char *name, PyObject *object, int dimensions) {
  return checked(c, name, view(c, name, object, false), dimensions);
}

const tensor *call_indices(call *c, const char *name, PyObject *object, int dimensions) {
  return checked(c, name, view(c, name, object, true), dimensions);
}

// Views a dense tensor that the adapter has just made.
static ffn_matrix fresh_rows(call *c, const char *name, PyObject *object, bool holds_indices) {
  ffn_matrix matrix = {0};
  const tensor *t = view(c, name, object, holds_indices);
  if (t) tensor_as_matrix(t, &matrix);
  return matrix;
}

ffn_matrix call_rows(call *c, const tensor *t) {
  ffn_matrix matrix = {0};
  if (c->state || tensor_as_matrix(t, &matrix)) return matrix;
  return fresh_rows(c, c->names[t - c->tensors],
                    keep(c, PyObject_CallMethodObjArgs(t->framework.adapter, names.contiguous, t->object, NULL)),
                    t->holds_indices);
}

// `first` is the dimension of the rows: 1 if one of experts comes before it.
static const ffn_weight *weight_from(call *c, const tensor *t, int first) {
  if (!t) return NULL;
  ffn_weight *weight = &c->weights[t - c->tensors];
  const bool has_columns = t->dimensions == first + 2;
  *weight = ffn_dense_weight(t->data, t->dtype, t->shape[first], has_columns ? t->shape[first + 1] : 1);
  weight->row_stride = t->strides[first];
  if (has_columns) weight->column_stride = t->strides[first + 1];
  if (first) weight->experts = t->shape[0], weight->expert_stride = t->strides[0];
  if (weight->experts == 0)  // which the library would take for one
    call_fail(c, PyExc_ValueError, "%s: expected at least 1 expert, got 0", c->names[t - c->tensors]);
  return weight;
}

const ffn_weight *call_weight(call *c, const char *name, PyObject *object) {
  return weight_from(c, call_tensor(c, name, object, 2), 0);
}

const ffn_weight *call_bias(call *c, const char *name, PyObject *object) {
  return object == Py_None ? NULL : weight_from(c, call_tensor(c, name, object, 1), 0);
}

const ffn_weight *call_expert_weight(call *c, const char *name, PyObject *object) {
  return weight_from(c, call_tensor(c, name, object, 3), 1);
}

const ffn_weight *call_expert_bias(call *c, const char *name, PyObject *object) {
  return object == Py_None ? NULL : weight_from(c, call_tensor(c, name, object, 2), 1);
}

static PyObject *allocate(call *c, PyObject *method, const int64_t *shape, int dimensions, ffn_dtype dtype) {
  if (c->state) return NULL;
  PyObject *sizes = shape_tuple(shape, dimensions), *code = PyLong_FromLong(dtype);
  PyObject *object = keep(c, sizes && code ? PyObject_CallMethodObjArgs(framework_in(c)->adapter, method,
                                                                        c->tensors[0].object, sizes, code, NULL)
                                           : NULL);
  Py_XDECREF(sizes);
  Py_XDECREF(code);
  return object;
}

static bool same_view(const tensor *a, const tensor *b) {
  bool same = a->data == b->data && a->dtype == b->dtype && a->dimensions == b->dimensions;
  for (int i = 0; same && i < a->dimensions; i++)
    same = a->shape[i] == b->shape[i] && (a->shape[i] == 1 || a->strides[i] == b->strides[i]);
  return same;
}

static void check_given_output(call *c, const tensor *out, const int64_t *shape, int dimensions, ffn_dtype dtype) {
  if (out->dimensions != dimensions || memcmp(out->shape, shape, (size_t)dimensions * sizeof *shape) != 0) {
    PyObject *expected = keep(c, shape_tuple(shape, dimensions)),
             *got = keep(c, shape_tuple(out->shape, out->dimensions));
    call_fail(c, PyExc_ValueError, "out: expected shape %S, got %S", expected, got);
  }
  if (out->dtype != dtype)
    call_fail(c, PyExc_TypeError, "out: expected dtype %s, got %s", dtype_name(dtype), dtype_name(out->dtype));
  if (!out->writable) call_fail(c, PyExc_ValueError, "out: expected a writable array, got a read-only one");
  if (tensor_overlaps_itself(out))
    call_fail(c, PyExc_ValueError, "out: expected elements that do not share memory, got an expanded view");
}

ffn_matrix call_output(call *c, PyObject *out, const tensor *like, int64_t columns, ffn_dtype dtype,
                       const tensor *in_place) {
  ffn_matrix matrix = {0};
  if (c->state) return matrix;
  int64_t shape[MAX_DIMENSIONS];
  memcpy(shape, like->shape, (size_t)like->dimensions * sizeof *shape);
  shape[like->dimensions - 1] = columns;
  if (!dtype) dtype = like->dtype;

  if (out != Py_None) {
    const bool made_copies = c->owned_count > 0;
    const tensor *t = call_tensor(c, "out", out, 0);
    if (!t) return matrix;
    c->given_out = out;
    check_given_output(c, t, shape, like->dimensions, dtype);
    const bool direct = tensor_as_matrix(t, &matrix);
    // The library checks for overlap exactly, but only among what it is given.
    for (const tensor *input = c->tensors; (made_copies || !direct) && input < t; input++)
      if (tensors_may_overlap(t, input) && !(input == in_place && same_view(t, input)))
        call_fail(c, PyExc_ValueError, "out: expected memory of its own, but it overlaps %s",
                  c->names[input - c->tensors]);
    if (direct) {
      c->written = out;
      return matrix;
    }
  }
  c->written = allocate(c, c->keeps_output ? names.zeros : names.empty, shape, like->dimensions, dtype);
  if (!c->state && c->keeps_output && c->given_out)
    discard(c, PyObject_CallMethodObjArgs(framework_in(c)->adapter, names.copy, c->written, out, NULL));
  return fresh_rows(c, "out", c->written, dtype == FFN_INT64);
}

static void check_status(call *c, ffn_status status) {
  if (status == FFN_OK) return;
  const bool about_dtype = strstr(ffn_last_error(), "dtype");
  call_fail(c,
            status == FFN_INVALID_ARGUMENT ? (about_dtype ? PyExc_TypeError : PyExc_ValueError)
            : status == FFN_OUT_OF_MEMORY  ? PyExc_MemoryError
                                           : PyExc_RuntimeError,
            "%s", ffn_last_error());
}

static void find_stream(call *c, ffn_context *context) {
  const framework *torch = framework_in(c);
  if (torch->exchange) {
    if (torch->exchange->current_work_stream(c->tensors[0].dlpack_device, context->device_index, &context->stream))
      c->state = FAILED;
    return;
  }
  PyObject *stream = keep(c, PyObject_CallMethodObjArgs(torch->adapter, names.stream, c->tensors[0].object, NULL));
  if (stream) context->stream = PyLong_AsVoidPtr(stream);
}

// On a GPU the workspace comes from torch, whose allocator knows about streams and graphs.
static void prepare_gpu(call *c, operation *run, const void *args, ffn_context *context) {
  find_stream(c, context);
  size_t bytes = 0;
  if (!c->state) check_status(c, run(context, args, &bytes));
  PyObject *workspace = bytes ? allocate(c, names.empty, &(int64_t){(int64_t)bytes}, 1, BYTES) : NULL;
  if (workspace && !tensor_address(framework_in(c), workspace, &context->workspace)) c->state = FAILED;
  context->workspace_bytes = bytes;
}

static void run_without_gil(call *c, operation *run, const void *args, uint32_t flags) {
  const tensor *first = &c->tensors[0];
  ffn_context context = {
      .size = sizeof context, .flags = flags, .device = first->device, .device_index = first->device_index};
  if (first->device == FFN_DEVICE_GPU)
    prepare_gpu(c, run, args, &context);
  else if (first->framework.kind == FRAMEWORK_TORCH && !use_torch_threads(&first->framework, &context))
    c->state = FAILED;
  if (c->state) return;
  PyThreadState *thread = PyEval_SaveThread();
  const ffn_status status = run(&context, args, NULL);
  PyEval_RestoreThread(thread);
  check_status(c, status);
}

static void deliver_output(call *c) {
  const framework *f = framework_in(c);
  if (c->written != c->given_out)
    discard(c, PyObject_CallMethodObjArgs(f->adapter, names.copy, c->given_out, c->written, NULL));
  else if (f->kind == FRAMEWORK_TORCH && keep(c, PyTuple_Pack(1, c->given_out)))
    discard(c, PyObject_CallMethodObjArgs(f->adapter, names.mark_written, c->owned[c->owned_count - 1], NULL));
}

PyObject *call_finish(call *c, operation *run, const void *args, uint32_t flags) {
  if (!c->state) run_without_gil(c, run, args, flags);
  if (!c->state && c->given_out) deliver_output(c);
  PyObject *result = c->state == FAILED   ? NULL
                     : c->state == OPAQUE ? Py_NotImplemented
                     : c->given_out       ? c->given_out
                                          : c->written;
  Py_XINCREF(result);
  while (c->owned_count > 0) Py_DECREF(c->owned[--c->owned_count]);
  return result;
}
