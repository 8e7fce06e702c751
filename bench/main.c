// ffnkit-bench: checks and times an operation on every device present.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "bench/limits.h"
#include "bench/options.h"
#include "bench/timing.h"
#include "harness/quantized.h"

enum { KERNELS_BYTES = 96 };
static const double CHECK_BUDGET = 1e8;

typedef struct {
  ffn_device_info info;
  char label[16];
  double read_limit, arithmetic_limit;
} device;

typedef struct {
  char kernels[KERNELS_BYTES];
  const char *fault;
  double microseconds, bytes;
} measurement;

static int rows_printed, faults;

static void note_kernel(void *kernels, const char *name) {
  const size_t used = strlen(kernels);
  if (!strstr(kernels, name)) snprintf((char *)kernels + used, KERNELS_BYTES - used, "%s%s", used ? "+" : "", name);
}

static measurement measure(const problem_spec *spec, ffn_context context, double seconds) {
  measurement result = {0};
  problem p = problem_new(context.device, *spec);
  buffer workspace = buffer_new(context.device, problem_workspace(&p, &context));
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.bytes;
  context.on_kernel = note_kernel;
  context.user_data = result.kernels;
  if (problem_run(&p, &context)) die("ffnkit-bench: %s", ffn_last_error());
  result.fault = problem_check(&p, CHECK_BUDGET);

  context.on_kernel = NULL;
  rotation copies = rotation_new(&p);
  result.microseconds = rotation_microseconds(&copies, &context, seconds);
  result.bytes = streamed_bytes(&copies);
  rotation_free(&copies);
  buffer_free(&workspace);
  problem_free(&p);
  return result;
}

static void print_json_format(const char *prefix, weight_spec weight, int64_t rows, int64_t columns) {
  weight = quantized_defaults(weight, rows, columns);
  printf("\"%sformat\": \"%s\", ", prefix, ffn_dtype_name(weight.format, NULL));
  if (has_scales_apart(weight.format))
    printf("\"%sblock\": [%lld, %lld], \"%szeros\": %s, ", prefix, (long long)weight.block_rows,
           (long long)weight.block_columns, prefix, weight.zeros_dtype ? "true" : "false");
}

static void print_json_settings(const options *o, const device *d, const problem_spec *spec) {
  printf("\"version\": \"%s\", \"device\": \"%s\", \"device_name\": \"%s\", \"tier\": \"%s\", \"cores\": %lld, ",
         ffn_version(), d->label, d->info.name, ffn_tier_name(d->info.tier), (long long)d->info.cores);
  printf("\"operation\": \"%s\", \"shape\": \"%s\", \"dtype\": \"%s\", \"layout\": \"%s\", ", operation_names[spec->op],
         o->shape_name, dtype_name(spec->dtype), layout_names[spec->layout]);
  printf("\"tokens\": %lld, \"n\": %lld, \"k\": %lld, ", (long long)spec->m, (long long)spec->n, (long long)spec->k);
  if (spec->op == OP_GATED_LINEAR || spec->op == OP_ACT_AND_MUL || problem_has_down(spec) || spec->ungated)
    printf("\"activation\": \"%s\", ", ffn_activation_name(spec->activation.function, NULL));
  if (spec->experts) printf("\"experts\": %lld, \"top_k\": %lld, ", (long long)spec->experts, (long long)spec->top_k);
  if (spec->quantized[0].format) print_json_format("", spec->quantized[0], spec->n, spec->k);
  if (spec->quantized[2].format && problem_has_down(spec))
    print_json_format("down_", spec->quantized[2], spec->k, spec->n);
  if (spec->quantized[2].format || spec->weight_dtype) printf("\"quantize_x\": %s, ", o->quantize_x ? "true" : "false");
  if (spec->weight_dtype) printf("\"weight_dtype\": \"%s\", ", dtype_name(spec->weight_dtype));
  if (spec->ungated) printf("\"no_gate\": true, ");
  if (spec->norm) printf("\"norm\": true, ");
  if (spec->has_residual) printf("\"residual\": true, ");
  if (spec->shared_n) printf("\"shared\": true, ");
  if (spec->order) printf("\"order\": %lld, ", (long long)spec->order);
  printf("\"batch_invariant\": %s, \"constant_weights\": true, \"seconds\": %g, ",
         o->batch_invariant ? "true" : "false", o->seconds);
}

static void print_row(const options *o, const device *d, const problem_spec *spec, const measurement *m) {
  const double bytes = m->bytes / m->microseconds * 1e6, operations = operation_count(spec) / m->microseconds * 1e6;
  const double of_memory = bytes / d->read_limit, of_arithmetic = operations / d->arithmetic_limit;
  const char *bound = of_memory > of_arithmetic ? "memory" : "arithmetic";
  if (m->fault) fprintf(stderr, "ffnkit-bench: wrong result on %s: %s\n", d->label, m->fault);
  faults += m->fault != NULL;
  if (o->json) {
    printf("%s\n  {", rows_printed ? "," : "[");
    print_json_settings(o, d, spec);
    printf(
        "\"kernel\": \"%s\", \"correct\": %s, \"bytes\": %.0f, \"microseconds\": %.3f, \"gb_per_s\": %.2f, "
        "\"gflop_per_s\": %.2f, "
        "\"limit_gb_per_s\": %.2f, \"limit_gflop_per_s\": %.2f, \"bound\": \"%s\", \"share_of_limit\": %.4f}",
        m->kernels, m->fault ? "false" : "true", m->bytes, m->microseconds, bytes / 1e9, operations / 1e9,
        d->read_limit / 1e9, d->arithmetic_limit / 1e9, bound, fmax(of_memory, of_arithmetic));
  } else {
    printf("%8lld  %-40s %12.1f %9.1f %10.1f %5.0f%% of %-11s %s\n", (long long)spec->m, m->kernels, m->microseconds,
           bytes / 1e9, operations / 1e9, 100 * fmax(of_memory, of_arithmetic), bound, m->fault ? "WRONG" : "ok");
  }
  rows_printed++;
  fflush(stdout);
}

static void measure_limits(const ffn_context *context, ffn_dtype dtype, double seconds, device *d) {
  const int cores = (int)d->info.cores;
#if HAS_GPU
  if (context->device == FFN_DEVICE_GPU) {
    snprintf(d->label, sizeof d->label, "gpu:%d", context->device_index);
    cuda_or_die(cudaSetDevice(context->device_index));
    d->read_limit = gpu_read_limit();
    d->arithmetic_limit = gpu_arithmetic_limit(cores, d->info.tier, dtype);
    return;
  }
#endif
  (void)context;
  snprintf(d->label, sizeof d->label, "cpu");
  d->read_limit = cpu_read_limit(cores, seconds);
  d->arithmetic_limit = cpu_arithmetic_limit(cores, d->info.tier, dtype, seconds);
}

// False if the device is absent.
static bool run_on(const options *o, ffn_device kind, int index, int threads) {
  const ffn_context context = {.size = sizeof context,
                               .flags = FFN_CONSTANT_WEIGHTS | (o->batch_invariant ? FFN_BATCH_INVARIANT : 0),
                               .device = kind,
                               .device_index = index,
                               .max_tier = o->tier,
                               .threads = threads};
  device d = {.info.size = sizeof d.info};
  if (ffn_describe_device(&context, &d.info)) return false;
  measure_limits(&context, o->spec.dtype, o->seconds, &d);
  if (!o->json) {
    printf("\n%s: %s, %lld %s, %s. Limits: reads %.1f GB/s, computes %.0f GFLOP/s\n", d.label, d.info.name,
           (long long)d.info.cores, kind == FFN_DEVICE_GPU ? "multiprocessors" : "threads", ffn_tier_name(d.info.tier),
           d.read_limit / 1e9, d.arithmetic_limit / 1e9);
    printf("%8s  %-40s %12s %9s %10s   %-19s %s\n", "tokens", "kernel", "microseconds", "GB/s", "GFLOP/s",
           "share of limit", "check");
  }
  for (int i = 0; i < o->tokens.count; i++) {
    problem_spec spec = o->spec;
    spec.m = o->tokens.values[i];
    if (o->quantize_x) spec.x_rounding = x_rounding_on(d.info.tier);
    const measurement result = measure(&spec, context, o->seconds);
    print_row(o, &d, &spec, &result);
  }
  return true;
}

static void print_title(const options *o) {
  const problem_spec *s = &o->spec;
  printf("ffnkit %s: %s, %s, %s, %s ", ffn_version(), operation_names[s->op], o->shape_name, dtype_name(s->dtype),
         layout_names[s->layout]);
  if (s->quantized[0].format) printf("%s ", ffn_dtype_name(s->quantized[0].format, NULL));
  printf("weights");
  if (s->quantized[2].format != s->quantized[0].format)
    printf(", %s down", ffn_dtype_name(s->quantized[2].format, NULL));
  puts(o->quantize_x ? ", x may be quantised" : "");
}

int main(int argc, char **argv) {
  const options o = parse_options(argc, argv);
  if (!o.json) print_title(&o);
  for (int i = 0; o.device != FFN_DEVICE_GPU && i < o.threads.count; i++)
    run_on(&o, FFN_DEVICE_CPU, 0, (int)o.threads.values[i]);
  int gpus = 0;
  while (o.device != FFN_DEVICE_CPU && run_on(&o, FFN_DEVICE_GPU, gpus, 0)) gpus++;
  if (gpus == 0 && o.device == FFN_DEVICE_GPU) die("ffnkit-bench: %s", ffn_last_error());
  if (gpus == 0 && o.device == ANY_DEVICE && !o.json) printf("\n%s\n", ffn_last_error());
  if (o.json) puts("\n]");
  return faults > 0;
}
