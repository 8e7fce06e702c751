// The device that ggml sees. Its memory is the host's under another name, which keeps llama.cpp from repacking the
// weights that are put there, and lets them stay in the mapped file.
#pragma once

#include "ggml-backend-impl.h"

extern struct ggml_backend_reg device_registration;
