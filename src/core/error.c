#include "core/error.h"

#include <stdio.h>

static _Thread_local char message[512];

const char *ffn_last_error(void) { return message; }

ffn_status ffn_vfail(ffn_status status, const char *format, va_list values) {
  vsnprintf(message, sizeof message, format, values);
  return status;
}

ffn_status ffn_fail(ffn_status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  ffn_vfail(status, format, values);
  va_end(values);
  return status;
}
