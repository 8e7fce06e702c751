#include <inttypes.h>
#include <string.h>

#include "api/products.h"

static ffn_indices read_list(ffn_call *call, const char *name, const ffn_matrix *list, int64_t length,
                             const char *reason) {
  const ffn_indices indices = ffn_check_indices(call, name, list);
  if (list->rows != 1) ffn_check_shape(call, name, list, 1, length);
  if (list->columns != length)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected length %" PRId64 ", %s, got %" PRId64, name, length, reason,
                  list->columns);
  return indices;
}

// How many of the listed experts' groups start before row `first`.
static int count_before(const ffn_product *product, const uint16_t *experts, int count, int32_t first) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (ffn_group_of(&product->groups, experts[middle], product->m).first < first)
      low = middle + 1;
    else
      count = middle;
  }
  return low;
}

// Two threads would race for the rows that groups share. Each group is compared with its neighbours in a sorted list.
static void check_groups_apart(ffn_call *call) {
  const ffn_product *product = &((const ffn_stepped_call *)call)->product;
  uint16_t sorted[FFN_MAX_EXPERTS];
  int count = 0;
  for (int32_t expert = 0; expert < product->groups.experts && !call->status; expert++) {
    const ffn_group group = ffn_group_of(&product->groups, expert, product->m);
    if (group.rows == 0) continue;
    const int place = count_before(product, sorted, count, group.first);
    for (int i = (int)ffn_max(place - 1, 0); i < ffn_min(place + 1, count); i++) {
      const ffn_group other = ffn_group_of(&product->groups, sorted[i], product->m);
      if (group.first < other.first + other.rows && other.first < group.first + group.rows)
        ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                      "offsets: expected groups that do not overlap, but %d and %d both have row %d", other.expert,
                      expert, (int)ffn_max(group.first, other.first));
    }
    memmove(sorted + place + 1, sorted + place, (size_t)(count++ - place) * sizeof *sorted);
    sorted[place] = (uint16_t)expert;
  }
}

static ffn_call *describe(ffn_stepped_call *whole, const ffn_context *context, const ffn_grouped_linear_args *given) {
  ffn_call *call = &whole->call;
  ffn_grouped_linear_args args;
  ffn_stepped_call_open(whole, context, NULL);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_grouped_linear_args, out));
  ffn_check_reserved(call, "args", args.reserved);

  ffn_product *product = ffn_begin_product_of(whole, &args.x, NULL);
  ffn_check_range(call, "x", " rows", args.x.rows, 0, FFN_MAX_GROUPED_ROWS);
  ffn_set_experts(call, product, "weight", args.weight);
  ffn_set_projection(call, product, 0, (ffn_projection){"weight", "bias", .weight = args.weight, .bias = args.bias},
                     "the columns of x");

  ffn_groups *groups = &product->groups;
  const bool counted = args.counts.dtype || args.counts.data;
  groups->offsets = read_list(call, "offsets", &args.offsets, groups->experts + !counted,
                              counted ? "one for each expert" : "one more than the experts");
  if (counted) groups->counts = read_list(call, "counts", &args.counts, groups->experts, "one for each expert");
  ffn_set_output(call, product, &args.out, args.x.dtype);
  groups->most_rows = (int32_t)args.x.rows;
  if (call->context.device == FFN_DEVICE_CPU) call->check_data = check_groups_apart;
  return call;
}

ffn_status ffn_grouped_linear(const ffn_context *context, const ffn_grouped_linear_args *args) {
  ffn_stepped_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_grouped_linear_workspace(const ffn_context *context, const ffn_grouped_linear_args *args,
                                        size_t *bytes) {
  ffn_stepped_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
