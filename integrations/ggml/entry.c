// What ggml calls when it loads the library. No struct of ggml's is touched until its version is known to be ours.
#include <stdio.h>
#include <string.h>

#include "device.h"
#include "ffnkit.h"
#include "team.h"

// Git abbreviates a commit to any length, and ggml may add "-dirty".
static bool is_our_commit(const char *commit) {
  const size_t length = strcspn(commit, "-"), ours = strlen(BUILT_FOR_COMMIT);
  return length > 0 && strncmp(commit, BUILT_FOR_COMMIT, length < ours ? length : ours) == 0;
}

static bool has_tuned_kernels(void) {
  ffn_device_info info = {.size = sizeof info};
  return ffn_describe_device(NULL, &info) == FFN_OK && info.tier != FFN_TIER_SCALAR;
}

// Some of llama.cpp's programs silence ggml's log, so a refusal goes to stderr.
__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void) {
  // ggml changes its structs more often than GGML_BACKEND_API_VERSION.
  if (strcmp(ggml_version(), BUILT_FOR_VERSION) != 0 || !is_our_commit(ggml_commit()))
    fprintf(stderr, "ffnkit: not used, because it was built for ggml %s (%s) and this is %s (%s)\n", BUILT_FOR_VERSION,
            BUILT_FOR_COMMIT, ggml_version(), ggml_commit());
  else if (!has_tuned_kernels())
    fputs("ffnkit: not used, because this processor has neither AVX2 nor NEON\n", stderr);
  else if (!team_find())
    fputs("ffnkit: not used, because it shares ggml's threads, and this ggml was built without GGML_OPENMP\n", stderr);
  else
    return &device_registration;
  return NULL;
}
