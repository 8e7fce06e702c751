// The workspace for splits of k, and the launch that adds them.
#pragma once

#include "core/backend.h"
#include "gpu/splits/parameters.h"

bool ffn_may_split(const ffn_product *p);

// Whether it has few outputs and a long k.
bool ffn_is_slender(const ffn_product *p);

// For as many splits as could pay. See ffn_backend's product_workspace.
int64_t ffn_split_workspace_bytes(const ffn_product *p);

// How many that has room for. See ffn_split_bytes.
int64_t ffn_most_stored_splits(const ffn_product *p, int64_t tiles, int width);

// Follows the launch that stored them, and finishes the product.
ffn_status ffn_add_stored_splits(const ffn_context *context, const char *name, const ffn_product *product,
                                 const ffn_stored_splits *splits);
