// Whether weights are worth keeping in the L2 cache.
#pragma once

#include "core/product.h"

enum { FFN_MOST_CACHED_BYTES = 40 << 20 };

// A model reads all its other weights before it returns to these, so they had better leave first. But an operand that
// the caller has not declared constant may have just been made, or be wanted again soon.
static inline bool ffn_streams_weights(const ffn_product *p) {
  return p->has_model_weights || p->groups.experts || ffn_weight_bytes(p) > FFN_MOST_CACHED_BYTES;
}
