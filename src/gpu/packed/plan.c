#include "gpu/packed/plan.h"

#include "gpu/device/token_tiles.h"
#include "gpu/packed/parameters.h"
#include "gpu/runtime/launch.h"

enum {
  GOOD_STAGES = 3,  // more and shorter ones are slower, since each costs a warp hundreds of cycles
  FEWEST_STAGES = 2,
  SAFE_TEAMS = 4,  // with 8 tokens, two stages of any format then fit the 99 KB of the smallest chips
  SHORT_ROW_BYTES = 768,

  // Of weights, for one multiprocessor.
  TILE_BYTES = 16 << 10,  // which it could load while a tile starts and ends
  LONG_KERNEL_BYTES = 400 << 10,
  NEXT_BYTES = 32 << 10,
};

// The choices from which a plan follows.
typedef struct {
  int loop;
  ffn_decoder decoder;
  int tokens, teams, shared_bytes;
  int64_t blocks;
  bool hopper, starts_quickly;
} shape;

bool ffn_few_tokens_accepts(const ffn_product *p) {
  const int most = p->groups.experts ? FFN_FEW_TOKENS * 3 / 2 : FFN_FEW_TOKENS;  // few groups then need a second tile
  return !p->batch_invariant && ffn_tokens_to_expect(p) <= most &&
         ffn_choose_decoder(p, FFN_IN_FEW_TOKENS) != FFN_NO_DECODER;
}

bool ffn_any_tokens_accepts(const ffn_product *p) { return ffn_choose_decoder(p, FFN_IN_ANY_TOKENS) != FFN_NO_DECODER; }

static int64_t row_bytes(const ffn_product *p, int64_t columns) {
  return ffn_format_bytes(p->weight[0].format, columns);
}

static bool has_narrow_codes(const ffn_product *p) { return row_bytes(p, 256) < 256; }

static int staged_tokens(const ffn_product *p, shape s) { return ffn_holds_x(p, s.shared_bytes) ? 0 : s.tokens; }

// With one row of tiles, they are as narrow as the same number of rounds allows.
static void plan_tiles(const ffn_product *p, shape s, ffn_packed_plan *plan) {
  plan->tokens = s.tokens;
  plan->token_tiles = p->groups.experts ? 1 : (int)ffn_ceil_div(p->m, s.tokens);
  const int64_t half_rows = ffn_ceil_div(p->n * ffn_weight_count(p), 2);
  int64_t tiles = ffn_ceil_div(half_rows, (int64_t)s.teams * FFN_PACKED_TEAM_ROWS);
  if (!p->groups.experts && plan->token_tiles == 1) tiles = ffn_round_up(tiles, s.blocks);
  plan->half_width = (int)ffn_round_up(ffn_ceil_div(half_rows, tiles), FFN_PACKED_WIDTH_STEP);
  plan->tiles = (int)ffn_ceil_div(half_rows, plan->half_width);
  plan->teams_shift = __builtin_ctz((unsigned)s.teams);
  plan->team_shift = __builtin_ctz((unsigned)(FFN_PACKED_CONSUMERS / s.teams));
}

// In bytes, as if all of a block's time went into loading.
static int64_t cost_of(const ffn_product *p, shape s) {
  ffn_packed_plan plan;
  plan_tiles(p, s, &plan);
  const int64_t token_tiles = p->groups.experts ? ffn_min(p->groups.experts, p->m) : plan.token_tiles;
  const int64_t weight_bytes = 2 * row_bytes(p, p->k) * plan.half_width;
  const int64_t x_bytes = staged_tokens(p, s) * p->k * FFN_OPERAND_BYTES / 4;  // from the cache
  return ffn_ceil_div(token_tiles * plan.tiles, s.blocks) * (weight_bytes + x_bytes + TILE_BYTES);
}

// Rows of x are padded so that lanes read different banks. Fragments would want 16 bytes, but the copy engine loses
// more to that than they do to 32.
static int x_padding(const ffn_product *p, shape s) {
  const bool by_words = s.loop == FFN_IN_FEW_TOKENS && p->weight[0].scales.data && row_bytes(p, 2) == 1;
  return by_words ? 64 : 32;
}

static void plan_stages(const ffn_product *p, shape s, int segment, ffn_packed_plan *plan) {
  plan->segment = segment;
  plan->x_pitch = (int)ffn_round_up((int64_t)FFN_OPERAND_BYTES * segment, FFN_LINE_BYTES) + x_padding(p, s);
  if (plan->held.has_rows) plan->x_pitch = plan->held.pitch;
  plan->x_offset = ffn_staged_bytes(p, (ffn_stage_size){plan->half_width, segment});
  plan->stage_bytes = (int)ffn_round_up(plan->x_offset + staged_tokens(p, s) * plan->x_pitch, FFN_SWIZZLE_PERIOD);
  plan->stages = (int)ffn_min((s.shared_bytes - plan->ring_offset) / plan->stage_bytes, FFN_PACKED_MAX_STAGES);
}

// Cuts k into equal segments, in each of which every warp of a team gets as many turns. False if too few stages fit.
static bool plan_ring(const ffn_product *p, shape s, ffn_packed_plan *plan) {
  plan_tiles(p, s, plan);
  const int partial_bytes = (int)ffn_min(s.tokens, 8) * FFN_PACKED_PARTIAL_PITCH * (int)sizeof(float);
  const int groups_bytes = p->groups.experts ? (int)sizeof(ffn_listed_groups) : 0;
  plan->groups_offset = FFN_PACKED_BARRIER_BYTES + partial_bytes;
  plan->held =
      ffn_plan_held_x(p, ffn_holds_x(p, s.shared_bytes), plan->groups_offset + groups_bytes, x_padding(p, s), s.hopper);
  plan->unread_offset = plan->held.end;
  plan->ring_offset =
      (int)ffn_round_up(plan->unread_offset + (s.starts_quickly ? FFN_PACKED_UNREAD_BYTES : 0), FFN_SWIZZLE_PERIOD);

  const int turn = s.loop == FFN_IN_FEW_TOKENS ? ffn_decoder_turn(s.decoder) : FFN_RUN;
  const int64_t piece = ffn_max(turn << plan->team_shift, ffn_segment_multiple(p)), pieces = ffn_ceil_div(p->k, piece);
  const int64_t piece_bytes =
      2 * row_bytes(p, piece) * plan->half_width + staged_tokens(p, s) * piece * FFN_OPERAND_BYTES;
  const int stages = p->groups.experts ? FEWEST_STAGES : GOOD_STAGES;  // experts' rows are best read whole
  int64_t most = ffn_max(ffn_min(s.shared_bytes / stages / piece_bytes, ffn_longest_boxed_segment(p) / piece), 1);
  do {
    const int64_t segment = ffn_ceil_div(pieces, ffn_ceil_div(pieces, most)) * piece;
    plan_stages(p, s, (int)ffn_min(segment, p->k), plan);
  } while (plan->stages < stages && --most > 0);
  return plan->stages >= FEWEST_STAGES;
}

// The cheapest of those that fit, or 0. More teams make a stage's segments shorter. Memory serves those more slowly,
// unless they are whole rows.
static int choose_teams(const ffn_product *p, shape s) {
  const bool any_will_do = row_bytes(p, p->k) <= SHORT_ROW_BYTES || s.tokens > FFN_FEW_TOKENS;
  const int most = any_will_do ? FFN_PACKED_CONSUMERS : has_narrow_codes(p) && s.tokens > 8 ? 4 : 2;
  int best = 0;
  int64_t lowest = INT64_MAX;
  for (s.teams = FFN_PACKED_CONSUMERS; s.teams > 0; s.teams /= 2) {
    // A team's size decides the order of the sums.
    if (p->batch_invariant ? s.teams != SAFE_TEAMS : s.teams > most) continue;
    ffn_packed_plan plan;
    const int64_t cost = cost_of(p, s);
    if (cost > lowest || !plan_ring(p, s, &plan)) continue;
    lowest = cost;
    best = s.teams;
  }
  return best;
}

// How the kernel meets its neighbours in the stream, on Hopper.
static void plan_overlap(const ffn_product *p, shape s, int64_t tiles, ffn_packed_plan *plan) {
  const int64_t block_stages = ffn_ceil_div(tiles, s.blocks) * ffn_ceil_div(p->k, plan->segment);
  plan->early_stages = block_stages <= plan->stages ? 1 : 2;
  if (!has_narrow_codes(p))
    plan->early_stages++;  // bytes are bound by memory, which gains more from this than x loses
  else if (plan->held.has_rows)
    plan->early_stages = 1;
  if (ffn_weight_bytes(p) >= s.blocks * LONG_KERNEL_BYTES) plan->next = ffn_plan_next_rows(p, s.blocks * NEXT_BYTES);
}

// Up to one octet, or a power of two. Real routing is uneven, so groups get more room than they are expected to need.
static int room_for_tokens(const ffn_product *p, int most) {
  const int64_t expected = ffn_tokens_to_expect(p);
  if (expected <= 8) return (int)(p->groups.experts ? ffn_min(ffn_max(p->groups.most_rows, 1), 8) : expected);
  int room = 16;
  while (room < most && room < expected) room *= 2;
  return room;
}

static const void *kernel_for(const ffn_product *p, shape s) {
  const bool bfloat16 = p->x_dtype == FFN_BFLOAT16;
  if (s.loop == FFN_IN_ANY_TOKENS) return bfloat16 ? ffn_any_tokens_kernel_bfloat16() : ffn_any_tokens_kernel_float16();
  return bfloat16 ? ffn_few_tokens_kernel_bfloat16(s.tokens) : ffn_few_tokens_kernel_float16(s.tokens);
}

static ffn_status run(const ffn_context *context, const char *name, const ffn_product *p, int loop, int most_tokens) {
  shape s = {.loop = loop,
             .decoder = ffn_choose_decoder(p, loop),
             .tokens = room_for_tokens(p, most_tokens),
             .shared_bytes = ffn_gpu_facts_of(context)->shared_bytes,
             .blocks = ffn_gpu_multiprocessors(context)};
  const bool holds_x = ffn_holds_x(p, s.shared_bytes);
  if (holds_x) s.tokens = (int)p->m;  // no other rows are held
  s.hopper = context->max_tier == FFN_TIER_SM90;
  s.starts_quickly = s.hopper && loop == FFN_IN_FEW_TOKENS && !p->groups.experts && ffn_has_boxes(p);
  s.teams = choose_teams(p, s);
  while (!s.teams && s.tokens > 8 && !holds_x) {  // a held x is one tile
    s.tokens /= 2;
    s.teams = choose_teams(p, s);
  }
  if (!s.teams) s.teams = SAFE_TEAMS;
  ffn_packed_plan plan = {0};
  plan_ring(p, s, &plan);

  const int64_t tiles = ffn_token_tiles(p, s.tokens) * plan.tiles;
  if (s.hopper) plan_overlap(p, s, tiles, &plan);
  plan.evicts_weights_first = plan.token_tiles == 1;
  plan.starts_quickly = s.starts_quickly && plan.token_tiles == 1;
  plan.is_plain = ffn_has_plain_epilogue(p);
  plan.most_singly = plan.is_plain && !p->groups.experts ? 2 : 1;  // in a group, each would wait for its row
  const ffn_stage_size size = {plan.half_width, plan.segment};
  const ffn_status status = ffn_plan_staging(p, s.decoder, size, s.hopper && ffn_has_boxes(p), &plan.staging);
  if (status) return status;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = kernel_for(p, s),
                                 .blocks = ffn_min(tiles, s.blocks),
                                 .threads = FFN_PACKED_THREADS,
                                 .shared_bytes = s.shared_bytes,
                                 .overlaps = true};
  ffn_product copy;
  return ffn_gpu_start(context, &launch, (const void *[]){ffn_product_after_norm(p, &plan.held, &copy), &plan});
}

ffn_status ffn_run_few_tokens(const ffn_context *context, const char *name, const ffn_product *product) {
  return run(context, name, product, FFN_IN_FEW_TOKENS, FFN_FEW_TOKENS);
}

ffn_status ffn_run_any_tokens(const ffn_context *context, const char *name, const ffn_product *product) {
  return run(context, name, product, FFN_IN_ANY_TOKENS, FFN_ANY_TOKENS);
}
