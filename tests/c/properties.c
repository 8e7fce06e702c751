// Any call, valid or not, gives the right result, or else a status and a message and writes nothing.
#include <string.h>

#include "api/region.h"
#include "tests/c/corruptions.h"
#include "tests/c/random_specs.h"

// Small, because all its memory is compared after every call. Every operand that it has is read.
static problem_spec small_spec(uint64_t *state, operation op) {
  problem_spec s = random_spec(state, op);
  s.m = random_bits(state) % 4 ? s.m % 20 + 1 : 1;
  if (op == OP_HADAMARD) s.m = s.m % (1 + 4000 / s.n) + 1;
  if (op != OP_HADAMARD) s.n = s.n % 32 + 1, s.k = s.k % 32 + 1, s.down_rows = s.down_rows % 32 + 1;
  if (op != OP_ROUTE) s.experts %= 9;
  if (op == OP_MOE_BLOCK) s.shared_n %= 32, s.top_k = 1 + (s.top_k - 1) % (s.experts / s.groups);
  s.seed = random_bits(state) >> 8;
  return s;
}

typedef struct {
  problem p;
  ffn_context context;
  buffer workspace;
  uint64_t inputs, everything;  // digests from before any call
} subject;

static uint64_t digest_of_inputs(const subject *s) {
  return buffers_digest(s->p.buffers, s->p.spec.op == OP_ROUTE ? IDS : OUT);
}

// A CPU's workspace is too large to hash every time, but whatever uses it starts at its head.
static uint64_t digest_of_everything(const subject *s) {
  buffer head = s->workspace;
  if (head.bytes > 1024) head.bytes = 1024;
  return buffers_digest(s->p.buffers, ROLE_COUNT) + buffers_digest(&head, 1);
}

static subject subject_new(uint64_t *state, operation op) {
  subject s = {.p = problem_new(test_context.device, small_spec(state, op)), .context = test_context};
  s.context.flags = (uint32_t)random_between(state, 0, FFN_CONSTANT_WEIGHTS | FFN_BATCH_INVARIANT);
  s.context.threads = (int32_t)random_between(state, 0, 2);
  const size_t misalignment = (size_t)random_between(state, 0, 300);
  s.context.workspace_bytes = problem_workspace(&s.p, &s.context);
  s.workspace = buffer_new(test_context.device, misalignment + s.context.workspace_bytes);
  s.context.workspace = s.workspace.data + misalignment;
  s.inputs = digest_of_inputs(&s);
  s.everything = digest_of_everything(&s);
  return s;
}

// Replaces the last message with one that no operation gives, and returns it.
static const char *forget_last_error(void) {
  static char marker[64];
  (void)ffn_describe_device(&test_context, NULL);
  return strncpy(marker, ffn_last_error(), sizeof marker - 1);
}

static void expect_status(const call *c, const char *spoilt, bool refused, size_t *bytes) {
  const char *stale = forget_last_error();
  const ffn_status status = problem_invoke(&c->arguments, &c->context, bytes);
  const bool explained = strcmp(ffn_last_error(), stale) != 0 && *ffn_last_error();
  EXPECT_THAT(refused ? status != FFN_OK && status != FFN_DEVICE_ERROR && explained : status == FFN_OK,
              "%s%s with %s: %s (%s)", operation_names[c->arguments.op], bytes ? "_workspace" : "", spoilt,
              ffn_status_name(status), explained ? ffn_last_error() : "no message");
}

static void expect_verdict(subject *s, const call *c, const char *spoilt, verdict expected) {
  size_t bytes = SIZE_MAX;
  expect_status(c, spoilt, expected == BAD_DESCRIPTION, &bytes);
  EXPECT(bytes == (expected == BAD_DESCRIPTION ? SIZE_MAX : s->context.workspace_bytes));
  expect_status(c, spoilt, expected != HARMLESS, NULL);
  EXPECT(!device_finish(test_context.device));
  if (expected != HARMLESS) {
    EXPECT_THAT(digest_of_everything(s) == s->everything, "%s with %s wrote something",
                operation_names[c->arguments.op], spoilt);
    return;
  }
  expect_right(&s->p);
  EXPECT(digest_of_inputs(s) == s->inputs && buffer_guards_intact(&s->workspace));
  problem_reset_output(&s->p);
  memset(s->workspace.host, POISON, s->workspace.bytes);
  buffer_upload(&s->workspace);
}

static void restore(const subject *s, call *c) {
  c->p = &s->p;
  c->map = map_arguments(&s->p, &c->arguments);
  c->context = s->context;
}

static void try_corruptions(uint64_t *state, subject *s) {
  call c;
  restore(s, &c);
  expect_verdict(s, &c, "nothing wrong", HARMLESS);
  for (const corruption *way = corruptions; way < corruptions + CORRUPTION_COUNT; way++) {
    restore(s, &c);
    expect_verdict(s, &c, way->name, way->apply(state, &c));
  }
  // Faults may cancel, so one that cannot is added: the last that is checked, which lets every check meet the others.
  for (int round = 0; round < 4; round++) {
    restore(s, &c);
    for (int i = 0; i < 4; i++) corruptions[random_between(state, 0, CORRUPTION_COUNT - 1)].apply(state, &c);
    c.map.matrices[OUT]->reserved = 1;
    expect_verdict(s, &c, "several faults", BAD_DESCRIPTION);
  }
}

// The checks are the same on every tier, so the scalar one has most of the cases.
TEST(properties, a_call_is_right_or_is_refused_and_writes_nothing, ON_BOTH) {
  const bool thorough = test_context.max_tier == FFN_TIER_SCALAR;
  const int problems = OP_COUNT * (test_quick ? (thorough ? 40 : 3) : thorough ? 400 : 6);
  for (int i = 0; i < problems; i++) {
    if (!test_next_case()) continue;
    uint64_t state = (uint64_t)test_context.max_tier << 32 | (uint64_t)i;
    subject s = subject_new(&state, (operation)(i % OP_COUNT));
    try_corruptions(&state, &s);
    buffer_free(&s.workspace);
    problem_free(&s.p);
  }
}

enum { ARENA = 1 << 15 };  // 16-bit elements, of which an operand reaches less than half in either direction

typedef struct {
  int64_t first, sizes[3], strides[3];  // experts, rows and columns
} strided;

static strided random_operand(uint64_t *state, bool is_output) {
  strided s = {.first = ARENA / 2 + random_between(state, 0, 100)};
  for (int i = 0; i < 3; i++) {
    const int64_t reach = 1 << random_between(state, 0, 9);
    s.sizes[i] = random_between(state, 1, i ? 9 : 3);
    s.strides[i] = random_between(state, -reach, reach);
  }
  if (!is_output) return s;
  s.sizes[0] = s.strides[2] = 1;
  s.strides[1] += s.strides[1] < 0 ? -s.sizes[2] : s.sizes[2];
  return s;
}

static ffn_region region_of(const uint16_t *arena, strided s) {
  ffn_region region = {.data = arena + s.first};
  EXPECT(ffn_region_span(&region, FFN_FLOAT16, s.sizes[1], s.sizes[2], s.strides[1], s.strides[2]));
  if (s.sizes[0] > 1) EXPECT(ffn_region_repeat(&region, s.sizes[0], s.strides[0]));
  return region;
}

// Writes `mark` to each element, and says whether one of them held `other`.
static bool paint(uint16_t *arena, strided s, uint16_t mark, uint16_t other) {
  bool met = false;
  for (int64_t expert = 0; expert < s.sizes[0]; expert++)
    for (int64_t row = 0; row < s.sizes[1]; row++)
      for (int64_t column = 0; column < s.sizes[2]; column++) {
        uint16_t *element = &arena[s.first + expert * s.strides[0] + row * s.strides[1] + column * s.strides[2]];
        met |= *element == other;
        *element = mark;
      }
  return met;
}

TEST(properties, overlap_is_found_exactly, ONCE) {
  static uint16_t arena[ARENA];
  uint64_t state = 1;
  for (int i = 0; i < (test_quick ? 20000 : 500000); i++) {
    const strided out = random_operand(&state, true), input = random_operand(&state, false);
    const ffn_region written = region_of(arena, out), read = region_of(arena, input);
    paint(arena, out, 1, 1);
    EXPECT_THAT(ffn_regions_overlap(&written, &read) == paint(arena, input, 0, 1), "pair %d was misjudged", i);
    paint(arena, out, 0, 1);
  }
}
