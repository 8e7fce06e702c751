// Ends a call whose tensors have been read: makes what it lacks, runs it and hands back its outputs.
#include <string.h>

#include "call.h"

enum {
  CHEAP_ELEMENTS = 1 << 22,  // of an output that may be allocated without Python, and before the shapes are checked
  BRIEF_ELEMENTS = 1 << 13,  // of all tensors, in a call that takes a few microseconds
  BRIEF_PRODUCTS = 1 << 18,  // and of its multiply-adds
};

static double elements_of(const ffn_matrix *matrix) { return (double)matrix->rows * (double)matrix->columns; }

static const framework *framework_in(const call *c) { return &c->tensors[0].framework; }

// Takes a new reference, or a failure, from a call into Python.
static void discard(call *c, PyObject *object) {
  if (!object) c->state = FAILED;
  Py_XDECREF(object);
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

// Keeps a dense tensor that the adapter has just made, and finds its memory.
static PyObject *adopt(call *c, PyObject *object, void **data) {
  if (call_keep(c, object)) c->state = tensor_address(framework_in(c), object, data);
  return object;
}

// The usual case of torch's adapter. Its Python, its keyword and a shape as one argument would each take time.
static PyObject *new_empty(const tensor *like, PyObject *shape) {
  PyObject *method = PyObject_GetAttr(like->object, names.new_empty);
  PyObject *made = method ? PyObject_Call(method, shape, NULL) : NULL;
  Py_XDECREF(method);
  return made;
}

static PyObject *make_tensor(PyObject *method, const tensor *like, PyObject *shape, ffn_dtype dtype) {
  if (method == names.empty && like->framework.is_torch && dtype == like->dtype) return new_empty(like, shape);
  PyObject *code = PyLong_FromLong(dtype), *adapter = like->framework.adapter;
  PyObject *made = code ? PyObject_CallMethodObjArgs(adapter, method, like->object, shape, code, NULL) : NULL;
  Py_XDECREF(code);
  return made;
}

// Its shape is the first `leading` dimensions of `like`, and then `columns`.
static PyObject *allocate(call *c, PyObject *method, const tensor *like, int leading, ffn_matrix *matrix) {
  PyObject *shape = shape_tuple(like->shape, leading, matrix->columns);
  PyObject *made = shape ? make_tensor(method, like, shape, matrix->dtype) : NULL;
  Py_XDECREF(shape);
  return adopt(c, made, &matrix->data);
}

// With no call into Python. NULL, with no failure, if this torch cannot.
static PyObject *allocate_directly(call *c, const tensor *like, ffn_matrix *matrix) {
  const int last = like->dimensions - 1;
  int64_t shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
  shape[last] = matrix->columns;
  strides[last] = 1;
  for (int i = last - 1; i >= 0; i--) {
    shape[i] = like->shape[i];
    strides[i] = strides[i + 1] * shape[i + 1];
  }
  PyObject *made = torch_empty_on_cpu(like->dimensions, shape, strides, matrix->dtype, &matrix->data);
  return made ? call_keep(c, made) : NULL;
}

// Python makes the large ones, since it has the right exception for a lack of memory.
static bool may_allocate_directly(const call *c, const output *o) {
  const bool is_plain = o->like->framework.is_torch && o->like->device == FFN_DEVICE_CPU && !c->dispatched;
  return is_plain && !c->keeps_output && elements_of(o->matrix) > 0 && elements_of(o->matrix) <= CHEAP_ELEMENTS;
}

static void copy(call *c, PyObject *target, PyObject *source) {
  if (!c->state) discard(c, PyObject_CallMethodObjArgs(framework_in(c)->adapter, names.copy, target, source, NULL));
}

static void make_copies_and_outputs(call *c) {
  for (int i = 0; i < c->count && !c->state; i++)
    if (c->awaits_copy[i])
      adopt(c, PyObject_CallMethodObjArgs(framework_in(c)->adapter, names.contiguous, c->tensors[i].object, NULL),
            &c->awaits_copy[i]->data);
  for (output *o = c->outputs; o < c->outputs + c->output_count && !c->state; o++) {
    if (!o->written && may_allocate_directly(c, o)) o->written = allocate_directly(c, o->like, o->matrix);
    if (o->written) continue;
    o->written = allocate(c, c->keeps_output ? names.zeros : names.empty, o->like, o->like->dimensions - 1, o->matrix);
    if (c->keeps_output && o->given) copy(c, o->written, o->given);
  }
}

static bool has_unaligned_weights(const call *c) {
  for (const tensor *t = c->tensors + 1; t < c->tensors + c->count; t++)
    if (t->dimensions >= 2 && (uintptr_t)t->data % 16) return true;
  return false;
}

// A torch tensor's call follows torch's current stream, or its number of threads.
static ffn_context context_for(call *c, uint32_t flags) {
  const tensor *first = &c->tensors[0];
  ffn_context context = {
      .size = sizeof context, .flags = flags, .device = first->device, .device_index = first->device_index};
  if (first->device == FFN_DEVICE_GPU) {
    if (has_unaligned_weights(c)) context.flags |= FFN_UNALIGNED_WEIGHTS;
    if (torch_exchange->current_work_stream(first->dlpack_device, first->device_index, &context.stream))
      c->state = FAILED;
  } else if (first->framework.is_torch) {
    context.threads = torch_threads();
  }
  return context;
}

static bool needs_much_memory(const call *c) {
  if (c->output_count == 0) return false;
  return c->has_copies || (!c->outputs[0].written && elements_of(c->outputs[0].matrix) > CHEAP_ELEMENTS);
}

static void prepare(call *c, runner *run, const void *args, ffn_context *context) {
  const bool on_gpu = context->device == FFN_DEVICE_GPU;
  size_t bytes = 0;
  if (on_gpu || needs_much_memory(c)) check_status(c, run(context, args, &bytes));  // which checks the shapes too
  make_copies_and_outputs(c);
  if (c->state || !on_gpu || bytes == 0) return;
  // From torch, whose allocator knows about streams and graphs.
  ffn_matrix workspace = {.dtype = BYTES, .columns = (int64_t)bytes};
  allocate(c, names.empty, c->tensors, 0, &workspace);
  context->workspace = workspace.data;
  context->workspace_bytes = bytes;
}

static void run_without_gil(call *c, runner *run, const void *args, uint32_t flags) {
  ffn_context context = context_for(c, flags);
  if (!c->state) prepare(c, run, args, &context);
  if (c->state) return;
  PyThreadState *thread = PyEval_SaveThread();
  const ffn_status status = run(&context, args, NULL);
  PyEval_RestoreThread(thread);
  check_status(c, status);
}

static bool is_brief(const call *c) {
#ifdef Py_GIL_DISABLED
  return false;  // nothing would guard the workspace
#endif
  if (c->tensors[0].device != FFN_DEVICE_CPU || c->output_count == 0) return false;
  const ffn_matrix *out = c->outputs[0].matrix;
  double others = 0;  // which each token may meet
  for (const tensor *t = c->tensors + 1; t < c->tensors + c->count; t++) others += tensor_elements(t);
  const double elements = tensor_elements(c->tensors) + others + elements_of(out);
  return elements <= BRIEF_ELEMENTS && (double)out->rows * others <= BRIEF_PRODUCTS;
}

// Releasing the GIL and allocating a workspace would take longer than the work. So brief calls keep the first, and can
// then share the second, of which they touch only a few pages.
static void run_with_gil(call *c, runner *run, const void *args, uint32_t flags) {
  static char workspace[1536 << 10];
  ffn_context context = {.size = sizeof context, .flags = flags, .threads = 1};
  prepare(c, run, args, &context);
  if (c->state) return;
  context.workspace = workspace;
  context.workspace_bytes = sizeof workspace;
  ffn_status status = run(&context, args, NULL);
  if (status == FFN_WORKSPACE_TOO_SMALL) {
    context.workspace = NULL;
    context.workspace_bytes = 0;
    status = run(&context, args, NULL);
  }
  check_status(c, status);
}

static PyObject *deliver(call *c) {
  const output *o = c->outputs;
  if (c->output_count == 0) return Py_NewRef(Py_None);
  if (c->output_count == 2) return PyTuple_Pack(2, o[0].written, o[1].written);
  if (!o->given) return Py_NewRef(o->written);
  if (o->written != o->given)
    copy(c, o->given, o->written);
  else if (framework_in(c)->is_torch && call_keep(c, PyTuple_Pack(1, o->given)))
    discard(c, PyObject_CallMethodObjArgs(framework_in(c)->adapter, names.mark_written, c->owned[c->owned_count - 1],
                                          NULL));
  return c->state ? NULL : Py_NewRef(o->given);
}

PyObject *call_finish(call *c, runner *run, const void *args, uint32_t flags) {
  if (!c->state && is_brief(c))
    run_with_gil(c, run, args, flags);
  else if (!c->state)
    run_without_gil(c, run, args, flags);
  PyObject *result = c->state == FAILED ? NULL : c->state == OPAQUE ? Py_NewRef(Py_NotImplemented) : deliver(c);
  while (c->owned_count > 0) Py_DECREF(c->owned[--c->owned_count]);
  return result;
}
