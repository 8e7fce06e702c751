// Rows rounded to E4M3, for the FP8 tensor cores. Each run of columns has a scale: its largest magnitude over 448.
#pragma once

#include "common.h"

enum { FFN_E4M3_RUN = 128 };

// Absent if codes is NULL.
typedef struct {
  uint8_t *codes;  // [row, column], with zeros to the end of the last run
  float *scales;   // [run, row], each run's on a 16-byte boundary
  int64_t code_stride, scale_stride;
} ffn_e4m3_rows;
