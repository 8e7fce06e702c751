// Plans a product: how many threads it pays for, which operand is packed, and where things lie in the workspace.
//
// With many tokens and few outputs, packing x would cost as much as multiplying it. So the two operands swap places:
// the weight is packed, and x is read where it lies.
#include "cpu/product.h"

#include <string.h>

#include "cpu/pass.h"

enum {
  WORK_OF_A_TEAM = 1 << 19,   // multiply-adds that pay for waking other threads
  WORK_PER_THREAD = 1 << 16,  // and then for each of them
  WORK_OF_AN_ELEMENT = 7,     // in those, of reading one of the larger operand
  WORK_OF_A_SUM = 16,         // the least that a sum takes
  WORK_OF_A_GATE = 24,        // and what an activation adds to it
  FEWEST_SUMS = 16,           // that many tokens take the time of, since each has a vector
};

static double work_for(const ffn_product *product, int64_t tokens, bool is_swapped) {
  const bool pads_outputs = product->k <= FFN_CPU_SHORT_K && !is_swapped;
  const double lanes = (double)tokens * (double)ffn_max(product->n, pads_outputs ? FEWEST_SUMS : 1);
  const double gates = product->activates ? (double)tokens * (double)product->n : 0;
  const bool reads_rows = is_swapped || product->weight[0].column_stride == 1;  // each in whole vectors
  const double elements =
      (double)ffn_max(tokens, product->n) * (double)ffn_max(product->k, reads_rows ? FEWEST_SUMS : 1);
  const double for_a_weight = lanes * (double)ffn_max(product->k, WORK_OF_A_SUM) + elements * WORK_OF_AN_ELEMENT;
  return ffn_weight_count(product) * for_a_weight + gates * WORK_OF_A_GATE;
}

static int workers_for(const ffn_context *context, double work) {
  return work >= (double)context->threads * WORK_PER_THREAD ? context->threads : (int)(work / WORK_PER_THREAD);
}

// The epilogue then transposes the sums, which a long k pays for, or outputs so few that most lanes would be idle.
static bool may_swap_operands(const ffn_product *p) {
  const ffn_weight_view *first = &p->weight[0], *last = ffn_last_weight(p);
  const bool is_narrow = p->n <= 2 * FFN_CPU_MAX_TOKENS && p->m >= 2 * p->n && p->k >= 2 * p->n - 1;
  if (!is_narrow || (p->k <= FFN_CPU_SHORT_K && (p->n > 3 || p->m < FFN_CPU_PADDING))) return false;
  const bool lie_alike = first->row_stride == last->row_stride && first->column_stride == last->column_stride;
  return ffn_common_dtype(p) && lie_alike && !p->groups.experts && !p->norm.is_present && !p->batch_invariant;
}

// A kernel that reads x where it lies has no packing to save, and only idle lanes count against it.
static bool swaps_operands(const ffn_context *context, const ffn_product *p) {
  if (!may_swap_operands(p)) return false;
  const int64_t most_outputs = p->weight[0].column_stride == 1 ? 11 : 8;
  if (p->n <= 3 || (p->n <= most_outputs && p->k >= 32 * p->n) || p->x.column_stride != 1) return true;
  return !ffn_cpu_choose(context->max_tier, p, p->m)->kernel->takes_unpacked_x;
}

// Its sums are the transpose of the product's. It has no epilogue of its own, and its x is the first weight.
// Inlined, it would keep a second product on the stack.
static __attribute__((noinline)) void swap(const ffn_product *p, ffn_product *to) {
  const ffn_weight_view *weight = &p->weight[0];
  const ffn_weight_view x = {
      .data = p->x.data, .format = weight->format, .row_stride = p->x.row_stride, .column_stride = p->x.column_stride};
  *to = (ffn_product){.m = p->n,
                      .n = p->m,
                      .k = p->k,
                      .x_dtype = p->x_dtype,
                      .x = {weight->data, weight->row_stride, weight->column_stride},
                      .paired = p->paired,
                      .weight = {x, x},
                      .groups.rows_per_x = 1};
}

static bool share_packing(const ffn_product *product) {
  const ffn_weight_view *first = &product->weight[0], *last = ffn_last_weight(product);
  if (!ffn_has_quantized_weight(product)) return true;
  const bool scaled_alike = first->block_columns == last->block_columns && first->groups == last->groups &&
                            !first->zeros.data == !last->zeros.data;
  return first->format.code == last->format.code && scaled_alike && first->permutation.data == last->permutation.data &&
         first->permutation.expert_stride == last->permutation.expert_stride;
}

int64_t ffn_cpu_product_workspace(const ffn_context *context, const ffn_product *product) {
  // A worker's room grows with the tokens up to a whole block. Their number grows only beyond that, and is rounded up,
  // so that ten times the tokens never need more than ten times the workspace.
  const double work = work_for(product, ffn_max(product->m, FFN_CPU_MAX_TOKENS), false);
  const int workers = workers_for(context, work + WORK_PER_THREAD);
  const ffn_cpu_room room = ffn_cpu_room_for(product, false);
  if (!may_swap_operands(product)) return ffn_cpu_room_bytes(&room, workers);
  const ffn_cpu_room other_room = ffn_cpu_room_for(product, true);
  // It must serve fewer tokens too.
  return ffn_max(ffn_cpu_room_bytes(&room, workers), ffn_cpu_room_bytes(&other_room, workers));
}

ffn_status ffn_cpu_product(const ffn_context *context, const ffn_product *product, void *workspace) {
  ffn_cpu_plan plan;  // neither is zeroed, since small calls would notice
  ffn_product other_way;
  plan.context = context;
  plan.unswapped = swaps_operands(context, product) ? product : NULL;
  const double work = work_for(product, product->m, plan.unswapped);
  plan.workers = work < WORK_OF_A_TEAM ? 1 : workers_for(context, work);
  plan.room = ffn_cpu_room_for(product, plan.unswapped);
  if (plan.unswapped) {
    swap(product, &other_way);
    product = &other_way;
  }
  plan.product = product;
  plan.interleaved = ffn_columns_interleaved(product);
  plan.packings = !plan.unswapped && share_packing(product) ? 1 : plan.room.packings;
  plan.moments = memset(workspace, 0, (size_t)plan.room.moments_bytes);
  plan.packed = (float *)((char *)workspace + plan.room.moments_bytes);
  plan.worker_memory = plan.packed + plan.room.packings * plan.room.packing_floats;
  ffn_cpu_run_passes(&plan);
  return FFN_OK;
}
