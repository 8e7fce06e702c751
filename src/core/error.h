#pragma once

#include <stdarg.h>

#include "ffnkit.h"

// Sets this thread's ffn_last_error() and returns `status`.
ffn_status ffn_fail(ffn_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
ffn_status ffn_vfail(ffn_status status, const char *format, va_list values) __attribute__((format(printf, 2, 0)));
