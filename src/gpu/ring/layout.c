// Cuts a product into the ring kernel's tiles and stages.
#include "gpu/ring/layout.h"

#include "gpu/device/token_tiles.h"

enum { ROW_PADDING = 64 };  // bytes, which put neighbouring rows in different banks

// Tiles differ by at most one column. In a dense product, every block gets the same number of them.
static ffn_ring_plan plan_tiles(const ffn_product *p, ffn_ring_choice choice) {
  const bool grouped = p->groups.experts, halved = choice.is_halved;
  const int64_t fewest_tiles = ffn_ceil_div(p->n, 2 * FFN_RING_HALF / ffn_weight_count(p));
  const int64_t tiles = grouped ? fewest_tiles : ffn_round_up(fewest_tiles, halved ? choice.blocks / 2 : choice.blocks);
  // Real routing is uneven, so groups get more room than they are expected to need.
  const int64_t room = ffn_min(ffn_round_up(ffn_tokens_to_expect(p), 8), FFN_RING_MAX_TOKENS);
  ffn_ring_plan plan = {.is_halved = halved,
                        .tokens = (int)(grouped ? ffn_min(p->groups.most_rows, room) : p->m),
                        .tiles = (int)tiles,
                        .narrow_width = (int)(p->n / tiles),
                        .wide_tiles = (int)(p->n % tiles),
                        .inputs = (int)(halved ? ffn_round_up(p->k / 2, 64) : p->k),
                        .weight_bytes = (int)ffn_dtype_bytes(ffn_native_dtype(p->weight[0].format)),
                        .x_bytes = (int)ffn_dtype_bytes(p->x_dtype)};
  const int half_width = (int)ffn_min(ffn_ceil_div(p->n, tiles), FFN_RING_HALF);
  plan.token_partials = (half_width + 1) / 4 * 4 + 2;  // 2 beyond a multiple of 4 spreads the tokens over the banks
  plan.warp_partials = plan.tokens * plan.token_partials;
  return plan;
}

// All that lies before the ring.
static void plan_places(const ffn_product *p, ffn_ring_choice choice, ffn_ring_plan *plan) {
  int end = FFN_RING_BARRIER_BYTES + FFN_RING_CONSUMERS * plan->warp_partials * 2 * (int)sizeof(float);
  plan->groups_offset = plan->inbox_offset = end;
  if (p->groups.experts) end += (int)sizeof(ffn_listed_groups);
  if (plan->is_halved) end += FFN_RING_INBOX_BARRIER_BYTES + plan->tokens * 2 * FFN_RING_HALF * (int)sizeof(float);
  plan->held = ffn_plan_held_x(p, ffn_holds_x(p, choice.shared_bytes), end, ROW_PADDING, choice.hopper);
  plan->ring_offset = (int)ffn_round_up(plan->held.end, 128);
  if (plan->held.has_rows) {
    plan->whole_x_offset = plan->held.rows;
    plan->x_pitch = plan->held.pitch;
  } else if (choice.keeps_whole_x) {
    plan->whole_x_offset = plan->ring_offset;
    plan->x_pitch = ffn_held_row_bytes(p);
    plan->ring_offset += plan->tokens * plan->x_pitch;
  }
}

static void plan_stages(const ffn_product *p, ffn_ring_choice choice, ffn_ring_plan *plan) {
  const int ring_bytes = choice.shared_bytes - plan->ring_offset;
  const int weight_rows = ffn_ring_weight_rows(p, plan), staged_tokens = plan->whole_x_offset ? 0 : plan->tokens;
  // The copy engine is up to eight times as fast with rows on 128-byte boundaries, which is worth the bank conflicts.
  const int padding = choice.hopper ? 0 : ROW_PADDING;
  const int room = ring_bytes / choice.fewest_stages - (weight_rows + staged_tokens) * padding;
  const int longest = room / (weight_rows * plan->weight_bytes + staged_tokens * plan->x_bytes) / 64 * 64;
  plan->segment = (int)ffn_round_up(ffn_ceil_div(plan->inputs, ffn_ceil_div(plan->inputs, longest)), 64);

  plan->pitch = plan->weight_bytes * plan->segment + padding;
  if (!plan->whole_x_offset) plan->x_pitch = plan->x_bytes * plan->segment + padding;
  plan->x_offset = weight_rows * plan->pitch;
  plan->stage_bytes = plan->x_offset + staged_tokens * plan->x_pitch;
  plan->stages = (int)ffn_min(ring_bytes / plan->stage_bytes, FFN_RING_MAX_STAGES);
  const int64_t fills = ffn_ceil_div(plan->tiles, choice.blocks) * ffn_ceil_div(plan->inputs, plan->segment);
  plan->refills = (int)ffn_min(ffn_max(fills - plan->stages, 0), INT32_MAX);
}

ffn_ring_plan ffn_lay_out_ring(const ffn_product *product, ffn_ring_choice choice) {
  ffn_ring_plan plan = plan_tiles(product, choice);
  plan_places(product, choice, &plan);
  plan_stages(product, choice, &plan);
  return plan;
}
