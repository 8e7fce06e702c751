// A counting sort of the slots. Beside the products that follow it takes no time, so it has no threads.
#include "cpu/sort.h"

#include <string.h>

ffn_status ffn_cpu_sort(const ffn_context *context, const ffn_sorting *job) {
  (void)context;
  int32_t *offsets = job->offsets;
  memset(offsets, 0, (size_t)(job->experts + 1) * sizeof *offsets);
  for (int32_t slot = 0; slot < job->slots; slot++) offsets[ffn_expert_of_slot(&job->choices, slot, job->experts)]++;
  for (int32_t expert = 0; expert < job->experts; expert++) offsets[expert + 1] += offsets[expert];
  // Each offset moves from its group's end to its start. The slots of no expert end up last, beyond every group.
  for (int32_t slot = job->slots - 1; slot >= 0; slot--)
    job->order[--offsets[ffn_expert_of_slot(&job->choices, slot, job->experts)]] = slot;
  return FFN_OK;
}
