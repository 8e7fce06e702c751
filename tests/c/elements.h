// For tests that write a problem's operands by hand.
#pragma once

#include "tests/c/test.h"

static inline void set(const problem *p, role which, int64_t row, int64_t column, double value) {
  write_element(p->tensors[which].dtype, problem_element(p, which, row, column), 0, value);
}

static inline double result(const problem *p, int64_t row, int64_t column) {
  return read_element(p->spec.out_dtype, problem_element(p, OUT, row, column), 0);
}

static inline void fill_with(const problem *p, role which, double value) {
  for (int64_t row = 0; row < p->tensors[which].rows; row++)
    for (int64_t column = 0; column < p->tensors[which].columns; column++) set(p, which, row, column, value);
}

static inline void upload_and_run(const problem *p) {
  for (role which = X; which < OUT; which++) buffer_upload(&p->buffers[which]);
  EXPECT_OK(problem_run(p, &test_context));
  buffer_download(&p->buffers[OUT]);
}
