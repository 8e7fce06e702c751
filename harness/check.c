// Compares a problem's output with the reference.
#include "harness/check.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "harness/routing.h"

const char *complain(const char *format, ...) {
  static _Thread_local char complaint[200];
  va_list values;
  va_start(values, format);
  vsnprintf(complaint, sizeof complaint, format, values);
  va_end(values);
  return complaint;
}

double value_at(const problem *p, role which, int64_t row, int64_t column) {
  return read_element(p->tensors[which].dtype, problem_element(p, which, row, column), 0);
}

const char *check_element(const problem *p, int64_t row, int64_t column, interval expected) {
  if (interval_contains(expected, value_at(p, OUT, row, column))) return NULL;
  return complain("out[%" PRId64 "][%" PRId64 "] is %.9g, expected %.9g to %.9g", row, column,
                  value_at(p, OUT, row, column), expected.low, expected.high);
}

static bool is_poisoned(const problem *p, role which, int64_t index) {
  const int64_t bytes = element_bytes(p->tensors[which].dtype);
  for (int64_t i = 0; i < bytes; i++)
    if ((unsigned char)p->buffers[which].host[index * bytes + i] != POISON) return false;
  return true;
}

const char *check_coverage(const problem *p, role which) {
  const tensor *out = &p->tensors[which];
  const int64_t elements = (int64_t)p->buffers[which].bytes / element_bytes(out->dtype);
  bool row_is_written = true;
  buffer_download(&p->buffers[which]);
  for (int64_t index = 0, row = 0, column = -out->offset; index < elements; index++, column++) {
    if (column == out->row_stride) column = 0, row++;
    if (column == 0 && p->spec.op == OP_GROUPED_LINEAR) row_is_written = routing_expert(p, row, 0) >= 0;
    const bool inside = row_is_written && column >= 0 && column < out->columns;
    if (inside == is_poisoned(p, which, index))
      return complain("element %" PRId64 " of the buffer of %s %s", index, which == OUT ? "out" : "ids",
                      inside ? "was left unwritten, or made from poison" : "lies in a gap, but was written");
  }
  return buffer_guards_intact(&p->buffers[which]) ? NULL : "memory beside an output was written";
}

const char *problem_check(const problem *p, double budget) {
  const char *uncovered = check_coverage(p, OUT);
  return uncovered                   ? uncovered
         : p->spec.op == OP_ROUTE    ? check_route(p)
         : p->spec.op == OP_HADAMARD ? check_hadamard(p, budget)
                                     : check_products(p, budget);
}
