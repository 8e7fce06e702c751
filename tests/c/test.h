// The test harness. A test runs once for each tier, with `test_context` set to reach that tier's kernels.
#pragma once

#include "core/activations.h"
#include "harness/problem.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// Iterates `item` over a list of values.
#define FOR_EACH(type, item, ...)                                                       \
  for (type item##_list[] = {__VA_ARGS__}, *item##_at = item##_list, item = *item##_at; \
       item##_at < item##_list + COUNT(item##_list) && ((item) = *item##_at, true); item##_at++)
#define FOR_EACH_DTYPE(item) FOR_EACH (ffn_dtype, item, FFN_BFLOAT16, FFN_FLOAT16, FFN_FLOAT32)

// ONCE runs with the scalar tier. NATIVE is added to another if a test measures what an emulator or a sanitizer
// changes, such as time or stack, or if it would take them too long. It is then skipped under --quick.
typedef enum { ON_CPU = 1, ON_GPU = 2, ON_BOTH = 3, ONCE = 4, NATIVE = 8, ON_HOPPER = 16 } test_scope;

void test_register(const char *suite, const char *name, test_scope scope, void (*body)(void));

#define TEST(suite, name, scope)                                                                                \
  static void name(void);                                                                                       \
  __attribute__((constructor)) static void register_##name(void) { test_register(#suite, #name, scope, name); } \
  static void name(void)

extern ffn_context test_context;
extern bool test_quick;  // fewer and smaller cases, for emulators and sanitizers
// The multiply-adds that expect_right spends on the reference. A test with many cases may lower it for itself.
extern double test_budget;

bool test_expect(bool holds, const char *file, int line, const char *format, ...) __attribute__((format(printf, 4, 5)));
#define EXPECT(condition) test_expect(condition, __FILE__, __LINE__, "%s", #condition)
#define EXPECT_THAT(condition, ...) test_expect(condition, __FILE__, __LINE__, __VA_ARGS__)
#define EXPECT_OK(call) EXPECT_THAT((call) == FFN_OK, "%s: %s", #call, ffn_last_error())

// Counts one case of a test. False if the command line asked to replay another.
bool test_next_case(void);
uint64_t test_case_number(void);

// Whether any call through test_context has used this kernel since the test began.
bool test_reached(const char *kernel);
bool test_avoided(const char *kernel);  // unlike the opposite of that, it holds in a replay too

// Runs a problem with a poisoned workspace of exactly the size that it asks for, and checks it. One case.
void test_problem(problem_spec spec);
void expect_right(const problem *p);

// A problem that suits any operation, with its biases. A block has every optional operand.
problem_spec test_spec(operation op, int64_t m, int64_t n, int64_t k);

// Thins out a long list of cases for --quick, and for the portable tier, where one kernel serves them all.
static inline bool is_left_out(int turn, int keep_one_in) {
  return (test_quick || test_context.max_tier == FFN_TIER_PORTABLE) && turn % keep_one_in;
}
