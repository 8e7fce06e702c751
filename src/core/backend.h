// What the API layer asks of a device. Contexts arrive checked and never NULL.
#pragma once

#include "core/decoding.h"
#include "core/encoding.h"
#include "core/experts.h"
#include "core/gating.h"
#include "core/narrowing.h"
#include "core/product.h"
#include "core/tidying.h"
#include "core/transform.h"

enum { FFN_WORKSPACE_ALIGNMENT = 256, FFN_MAX_THREADS = 1024 };

typedef struct {
  // Replaces max_tier with the value that will be used, or fails if the device is absent.
  ffn_status (*resolve)(ffn_context *context);
  // Optional: the threads for a context that names none, now and at their fewest so far. The second is quicker.
  int (*default_threads)(void);
  int (*fewest_default_threads)(void);
  ffn_status (*describe)(const ffn_context *context, ffn_device_info *info);
  const char *(*kernel_name)(int index, ffn_tier *tier);

  // Everything below runs between enter and leave, which gives the thread back what enter put in `previous`.
  ffn_status (*enter)(const ffn_context *context, void **previous);
  void (*leave)(void *previous);
  ffn_status (*check_address)(const ffn_context *context, const char *name, const void *address);  // optional

  ffn_status (*allocate)(const ffn_context *context, size_t bytes, void **memory);
  void (*release)(const ffn_context *context, void *memory);

  // Optional, both or neither. Without them, every product applies its norm itself. With them, only one for which the
  // second is true does, and fills in its `normalized` if that is wanted.
  ffn_status (*normalize)(const ffn_context *context, const ffn_normalizing *normalizing);
  bool (*applies_norm)(const ffn_context *context, const ffn_product *product);
  int norm_mailbox_bytes;

  // Optional, all or none. The first two may be called outside enter and leave. The first depends on no pointer, and
  // sets room aside. The product then loses any permutation that its weights share, and gets a tidy x unless the second
  // is true.
  bool (*needs_tidy_x)(const ffn_context *context, const ffn_product *product);
  bool (*takes_any_x)(const ffn_context *context, const ffn_product *product);
  ffn_status (*tidy)(const ffn_context *context, const ffn_tidying *tidying);

  // Optional, all or none, for products that want a narrow_x. The first depends on neither m nor any pointer, and is
  // true wherever the second is. Both may be called outside enter and leave.
  bool (*may_narrow_x)(const ffn_context *context, const ffn_product *product);
  bool (*narrows_x)(const ffn_product *product);
  ffn_status (*narrow)(const ffn_context *context, const ffn_narrowing *narrowing);

  // Optional. Depends on no pointer, and never shrinks as m grows. It may be called outside enter and leave.
  int64_t (*product_workspace)(const ffn_context *context, const ffn_product *product);
  ffn_status (*product)(const ffn_context *context, const ffn_product *product, void *workspace);
  ffn_status (*gating)(const ffn_context *context, const ffn_gating *gating);
  ffn_status (*decode)(const ffn_context *context, const ffn_decoding *decoding);
  ffn_status (*encode)(const ffn_context *context, const ffn_encoding *encoding);  // optional

  int32_t unsorted_slots;  // the most that a grouped product sorts by itself
  // What follows it starts only when all work before it has ended.
  ffn_status (*sort)(const ffn_context *context, const ffn_sorting *sorting);
  ffn_status (*mix)(const ffn_context *context, const ffn_mixing *mixing);
  int64_t (*route_workspace)(const ffn_context *context, const ffn_routing *routing);  // optional
  ffn_status (*route)(const ffn_context *context, const ffn_routing *routing, void *workspace);

  // The first may be called outside enter and leave, as may route_workspace.
  int64_t (*transform_workspace)(const ffn_context *context, const ffn_transform *transform);
  ffn_status (*transform)(const ffn_context *context, const ffn_transform *transform, void *workspace);
} ffn_backend;

extern const ffn_backend ffn_cpu_backend, ffn_gpu_backend;

static inline void ffn_report_kernel(const ffn_context *context, const char *name) {
  if (context->on_kernel) context->on_kernel(context->user_data, name);
}
