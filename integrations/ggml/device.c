#include "device.h"

#include <string.h>

#include "backend.h"
#include "calls.h"

// Most of ggml's callbacks are told which object they are about, and here there is one of each.
#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

static struct ggml_backend_device device;
static struct ggml_backend_buffer_type memory;

static ggml_backend_buffer_t adopt(ggml_backend_buffer_t buffer) {
  if (buffer) buffer->buft = &memory;
  return buffer;
}

static const char *memory_name(ggml_backend_buffer_type_t self) { return BACKEND_NAME; }
static bool is_host(ggml_backend_buffer_type_t self) { return true; }

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t self, size_t bytes) {
  return adopt(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes));
}

static size_t alignment(ggml_backend_buffer_type_t self) {
  return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
}

static struct ggml_backend_buffer_type memory = {
    .iface = {.get_name = memory_name, .alloc_buffer = allocate, .get_alignment = alignment, .is_host = is_host},
    .device = &device};

static const char *device_name(ggml_backend_dev_t self) { return BACKEND_NAME; }
static const char *description(ggml_backend_dev_t self) { return BACKEND_NAME " " FFN_VERSION; }
static void get_memory(ggml_backend_dev_t self, size_t *free, size_t *total) { *free = *total = 0; }
static enum ggml_backend_dev_type device_type(ggml_backend_dev_t self) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; }
static ggml_backend_t start(ggml_backend_dev_t self, const char *options) { return backend_new(self); }
static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t self) { return &memory; }
static bool can_read(ggml_backend_dev_t self, ggml_backend_buffer_type_t type) {
  return ggml_backend_buft_is_host(type);
}

static void get_properties(ggml_backend_dev_t self, struct ggml_backend_dev_props *properties) {
  *properties = (struct ggml_backend_dev_props){.name = device_name(self),
                                                .description = description(self),
                                                .type = device_type(self),
                                                .caps = {.buffer_from_host_ptr = true, .mmap_support = true}};
}

static ggml_backend_buffer_t wrap(ggml_backend_dev_t self, void *data, size_t bytes, size_t largest_tensor) {
  return adopt(ggml_backend_cpu_buffer_from_ptr(data, bytes));
}

// Attention multiplies too, by its cache or by what it has computed. A weight with no buffer is yet to be placed.
static bool is_our_weight(const struct ggml_tensor *tensor) {
  const struct ggml_tensor *whole = tensor->view_src ? tensor->view_src : tensor;
  if (whole->op != GGML_OP_NONE || whole->flags & GGML_TENSOR_FLAG_INPUT) return false;
  return !whole->buffer || whole->buffer->buft == &memory;
}

// The answer never depends on the number of tokens: llama.cpp asks once, and does not repack a weight that we take.
static bool can_run(ggml_backend_dev_t self, const struct ggml_tensor *node) {
  if (ggml_op_is_empty(node->op)) return true;
  if (is_product(node) && !is_our_weight(node->src[0])) return false;
  kernel_call call;
  size_t workspace_bytes = 0;
  const ffn_context context = {.size = sizeof context, .threads = 1};
  return call_for_node(node, &call) && call_invoke(&call, context, &workspace_bytes) == FFN_OK;
}

static struct ggml_backend_device device = {.iface = {.get_name = device_name,
                                                      .get_description = description,
                                                      .get_memory = get_memory,
                                                      .get_type = device_type,
                                                      .get_props = get_properties,
                                                      .init_backend = start,
                                                      .get_buffer_type = buffer_type,
                                                      .buffer_from_host_ptr = wrap,
                                                      .supports_op = can_run,
                                                      .supports_buft = can_read},
                                            .reg = &device_registration};

static const char *registered_name(ggml_backend_reg_t self) { return BACKEND_NAME; }
static size_t count_devices(ggml_backend_reg_t self) { return 1; }
static ggml_backend_dev_t get_device(ggml_backend_reg_t self, size_t index) { return &device; }

static void *find_function(ggml_backend_reg_t self, const char *name) {
  const union {
    ggml_backend_set_n_threads_t function;
    void *address;
  } set_threads = {backend_set_threads};
  return strcmp(name, "ggml_backend_set_n_threads") == 0 ? set_threads.address : NULL;
}

struct ggml_backend_reg device_registration = {.api_version = GGML_BACKEND_API_VERSION,
                                               .iface = {.get_name = registered_name,
                                                         .get_device_count = count_devices,
                                                         .get_device = get_device,
                                                         .get_proc_address = find_function}};
// NOLINTEND(misc-unused-parameters)
