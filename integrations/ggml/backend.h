// Runs graphs. Each of llama.cpp's contexts has a back end of its own, with a workspace that grows as it must.
#pragma once

#include "ggml-backend-impl.h"

#define BACKEND_NAME "ffnkit"

// NULL if there is no memory.
ggml_backend_t backend_new(ggml_backend_dev_t device);
void backend_set_threads(ggml_backend_t backend, int threads);
