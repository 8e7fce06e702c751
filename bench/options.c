#include "bench/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/quantized.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static const struct {
  const char *name;
  int64_t hidden, intermediate;
  int32_t activation;
  int64_t experts, top_k;
} models[] = {
#define MODEL(name, hidden, intermediate, activation, experts, top_k) \
  {name, hidden, intermediate, activation, experts, top_k},
#include "bench/models.inc"
#undef MODEL
};

static const char *const device_names[] = {"all", "cpu", "gpu"};

// The library's names for something, with their values.
typedef struct {
  int count;
  const char *names[MAX_LIST];
  int32_t values[MAX_LIST];
} name_list;

static void add_name(name_list *list, const char *name, int32_t value) {
  if (!name || list->count == MAX_LIST) return;
  list->names[list->count] = name;
  list->values[list->count++] = value;
}

static name_list dtypes(void) {
  name_list list = {0};
  for (ffn_dtype dtype = FFN_FLOAT32; dtype <= FFN_BFLOAT16; dtype++)
    add_name(&list, ffn_dtype_name(dtype, NULL), dtype);
  return list;
}

static name_list formats(void) {
  name_list list = {0};
  for (ffn_dtype format = FFN_INT4; format < FFN_DTYPE_LIMIT; format++)
    add_name(&list, ffn_dtype_name(format, NULL), format);
  return list;
}

static name_list activations(void) {
  name_list list = {0};
  for (int32_t function = 0; function < MAX_LIST; function++)
    add_name(&list, ffn_activation_name(function, NULL), function);
  return list;
}

static name_list tiers(void) {
  name_list list = {0};
  for (ffn_tier tier = FFN_TIER_SCALAR; tier < 2 * FFN_TIER_PORTABLE; tier++)
    add_name(&list, ffn_tier_name(tier), tier);
  return list;
}

static void print_names(const char *title, name_list list) {
  printf("%s:", title);
  for (int i = 0; i < list.count; i++) printf(" %s", list.names[i]);
  puts("");
}

static _Noreturn void print_help(void) {
  puts(
      "Usage: ffnkit-bench [OPERATION] [OPTIONS]\n\n"
      "Runs an operation with seeded weights on every device present, checks the result against float64, and\n"
      "compares its time with the device's limit, which it measures too.\n\n"
      "OPERATION is mlp (the default), gated_linear, linear, gemm, moe, moe_block, grouped_linear, route, or\n"
      "act_and_mul or hadamard (N outputs a token).\n\n"
      "  --model NAME       take the shape and activation from a model below (default llama-3.2-1b, or\n"
      "                     granite-3.0-1b-a400m for an operation with experts)\n"
      "  --shape NxK        weights of N rows and K columns; for an MLP, intermediate x hidden. Overrides a model's.\n"
      "  --experts ExT      E experts, of which each token chooses T at random\n"
      "  --tokens LIST      rows of x, such as 1,8,512 (default 1,4,8,16)\n"
      "  --dtype NAME       one of the types below (default bfloat16)\n"
      "  --weight-dtype NAME  give the weights another, beside a float32 x\n"
      "  --no-gate          leave out the gate of an MLP, or give linear the activation\n"
      "  --norm, --residual add an RMS norm before the layer, and a residual after it\n"
      "  --shared           give moe_block a shared expert as large as the others\n"
      "  --format NAME      quantise the weights to one of the formats below\n"
      "  --down-format NAME give down another, as q6_k is in a Q4_K_M file\n"
      "  --block SIZE       what one scale covers, in a format that has them apart: columns, ROWSxCOLUMNS, row or\n"
      "                     tensor (default 128; 128x128 for fp8, 64 for nf4, 32 for mxfp4, 16 for nvfp4)\n"
      "  --zeros            give int4 and int8 zero points\n"
      "  --quantize-x       set FFN_QUANTIZE_X\n"
      "  --activation NAME  one of the activations below\n"
      "  --layout NAME      of the weights: separate (default), stacked, interleaved, transposed (gemm's default),\n"
      "                     transposed-interleaved, scattered or reversed\n"
      "  --batch-invariant  set FFN_BATCH_INVARIANT\n"
      "  --device NAME      all (default), cpu or gpu\n"
      "  --tier NAME        use no kernel above this one of the tiers below\n"
      "  --threads LIST     CPU threads, such as 1,2,4 (default: all that are allowed)\n"
      "  --seconds NUMBER   how long to time each case on a CPU (default 1)\n"
      "  --json             print a JSON array instead of a table\n"
      "  --help, --version\n");
  print_names("Types", dtypes());
  print_names("Formats", formats());
  print_names("Activations", activations());
  print_names("Tiers", tiers());
  puts("\nModels (intermediate x hidden):");
  for (int i = 0; i < COUNT(models); i++)
    printf(models[i].experts ? "  %-22s %lldx%lld, experts %lldx%lld\n" : "  %-22s %lldx%lld\n", models[i].name,
           (long long)models[i].intermediate, (long long)models[i].hidden, (long long)models[i].experts,
           (long long)models[i].top_k);
  exit(0);
}

static _Noreturn void reject(const char *option, const char *expected, const char *value) {
  fprintf(stderr, "ffnkit-bench: %s: expected %s, got '%s'\n", option, expected, value);
  exit(2);
}

static int choose(const char *option, const char *value, const char *const *names, int count) {
  char expected[400] = "one of";
  for (int i = 0; i < count; i++) {
    if (strcmp(value, names[i]) == 0) return i;
    snprintf(expected + strlen(expected), sizeof expected - strlen(expected), "%s %s", i ? "," : "", names[i]);
  }
  reject(option, expected, value);
}

static number_list parse_numbers(const char *option, const char *value, char separator, int64_t max,
                                 const char *expected) {
  number_list list = {0};
  for (const char *rest = value;; rest++) {
    char *end = NULL;
    const long long number = strtoll(rest, &end, 10);
    if (number < 1 || number > max || list.count == MAX_LIST || (*end && *end != separator))
      reject(option, expected, value);
    list.values[list.count++] = number;
    if (!*end) return list;
    rest = end;
  }
}

static void set_model(options *o, const char *value) {
  const char *names[COUNT(models)];
  for (int i = 0; i < COUNT(models); i++) names[i] = models[i].name;
  const int model = choose("--model", value, names, COUNT(models));
  o->spec.n = models[model].intermediate;
  o->spec.k = models[model].hidden;
  o->spec.experts = models[model].experts;
  o->spec.top_k = models[model].top_k;
  o->spec.activation.function = models[model].activation;
  snprintf(o->shape_name, sizeof o->shape_name, "%s", value);
}

static number_list parse_shape(const char *value) {
  const char *expected = "two sizes from 1 to 16777216, such as 8192x2048";
  const number_list sizes = parse_numbers("--shape", value, 'x', 1 << 24, expected);
  if (sizes.count != 2) reject("--shape", expected, value);
  return sizes;
}

static void set_shape(options *o, number_list sizes) {
  o->spec.n = sizes.values[0];
  o->spec.k = sizes.values[1];
  snprintf(o->shape_name, sizeof o->shape_name, "%lldx%lld", (long long)o->spec.n, (long long)o->spec.k);
}

static number_list parse_experts(const char *value) {
  const char *expected = "a count up to 4096 and how many are chosen, such as 128x8";
  const number_list numbers = parse_numbers("--experts", value, 'x', FFN_MAX_EXPERTS, expected);
  if (numbers.count != 2 || numbers.values[1] > numbers.values[0]) reject("--experts", expected, value);
  return numbers;
}

static int32_t choose_value(const char *option, const char *value, name_list list) {
  return list.values[choose(option, value, list.names, list.count)];
}

static double parse_seconds(const char *value) {
  char *end = NULL;
  const double seconds = strtod(value, &end);
  if (*end || !(seconds > 0 && seconds <= 3600)) reject("--seconds", "a number above 0 and up to 3600", value);
  return seconds;
}

static void set_block(weight_spec *weight, const char *value) {
  if (strcmp(value, "row") == 0 || strcmp(value, "tensor") == 0) {
    weight->block_rows = strcmp(value, "row") == 0 ? 1 : WHOLE;
    weight->block_columns = WHOLE;
    return;
  }
  const char *expected = "columns, rows and columns such as 128x128, row or tensor";
  const number_list sizes = parse_numbers("--block", value, 'x', 1 << 24, expected);
  if (sizes.count > 2) reject("--block", expected, value);
  weight->block_rows = sizes.count == 2 ? sizes.values[0] : 1;
  weight->block_columns = sizes.values[sizes.count - 1];
}

// What other options only supply a default for.
typedef struct {
  int activation, layout;
  number_list shape, experts;
  weight_spec weight;
  ffn_dtype down_format;
  bool has_shared_expert;
} overrides;

// False if the word is no option that stands alone.
static bool set_switch(options *o, overrides *chosen, const char *word) {
  if (strcmp(word, "--json") == 0)
    o->json = true;
  else if (strcmp(word, "--batch-invariant") == 0)
    o->batch_invariant = true;
  else if (strcmp(word, "--quantize-x") == 0)
    o->quantize_x = true;
  else if (strcmp(word, "--zeros") == 0)
    chosen->weight.zeros_dtype = FFN_INT32;
  else if (strcmp(word, "--no-gate") == 0)
    o->spec.ungated = true;
  else if (strcmp(word, "--norm") == 0)
    o->spec.norm = NORM_RMS;
  else if (strcmp(word, "--residual") == 0)
    o->spec.has_residual = true;
  else if (strcmp(word, "--shared") == 0)
    chosen->has_shared_expert = true;
  else
    return false;
  return true;
}

static void set_option(options *o, overrides *chosen, const char *name, const char *value) {
  if (strcmp(name, "--model") == 0)
    set_model(o, value);
  else if (strcmp(name, "--shape") == 0)
    chosen->shape = parse_shape(value);
  else if (strcmp(name, "--tokens") == 0)
    o->tokens = parse_numbers(name, value, ',', 1 << 24, "counts from 1 to 16777216, such as 1,8");
  else if (strcmp(name, "--experts") == 0)
    chosen->experts = parse_experts(value);
  else if (strcmp(name, "--threads") == 0)
    o->threads = parse_numbers(name, value, ',', 1024, "counts from 1 to 1024, such as 1,2");
  else if (strcmp(name, "--dtype") == 0)
    o->spec.dtype = choose_value(name, value, dtypes());
  else if (strcmp(name, "--weight-dtype") == 0)
    o->spec.weight_dtype = choose_value(name, value, dtypes());
  else if (strcmp(name, "--format") == 0)
    chosen->weight.format = choose_value(name, value, formats());
  else if (strcmp(name, "--down-format") == 0)
    chosen->down_format = choose_value(name, value, formats());
  else if (strcmp(name, "--block") == 0)
    set_block(&chosen->weight, value);
  else if (strcmp(name, "--activation") == 0)
    chosen->activation = choose_value(name, value, activations());
  else if (strcmp(name, "--layout") == 0)
    chosen->layout = choose(name, value, layout_names, LAYOUT_COUNT);
  else if (strcmp(name, "--device") == 0)
    o->device = ANY_DEVICE + choose(name, value, device_names, COUNT(device_names));
  else if (strcmp(name, "--tier") == 0)
    o->tier = choose_value(name, value, tiers());
  else if (strcmp(name, "--seconds") == 0)
    o->seconds = parse_seconds(value);
  else
    reject("option", "one that --help lists", name);
}

// The check needs to know the order, which is the smallest that the library accepts.
static void settle_order(problem_spec *spec) {
  const ffn_matrix row = ffn_dense_matrix(NULL, spec->dtype, 1, spec->n);
  ffn_hadamard_args args = {.size = sizeof args, .x = row, .scale = 1, .out = row};
  size_t bytes = 0;
  if (ffn_hadamard_workspace(NULL, &args, &bytes)) die("ffnkit-bench: %s", ffn_last_error());
  do args.order++;
  while (ffn_hadamard_workspace(NULL, &args, &bytes));
  spec->order = args.order;
}

static void settle_formats(options *o, overrides chosen) {
  const operation op = o->spec.op;
  weight_spec *weights = o->spec.quantized;
  weights[0] = weights[1] = weights[2] = chosen.weight;
  if (chosen.down_format) weights[2].format = chosen.down_format;
  const bool takes_formats = op == OP_LINEAR || op == OP_GATED_LINEAR || op == OP_GROUPED_LINEAR;
  if (chosen.down_format && !problem_has_down(&o->spec)) reject("--down-format", "mlp or moe", operation_names[op]);
  if (weights[0].format && !takes_formats && !problem_has_down(&o->spec))
    reject("--format", "an operation that takes quantised weights", operation_names[op]);

  const char *name = ffn_dtype_name(weights[0].format ? weights[0].format : o->spec.dtype, NULL);
  if (chosen.weight.block_columns && !has_scales_apart(weights[0].format) && !has_scales_apart(weights[2].format))
    reject("--block", "a --format whose scales are an array of their own", name);
  if (chosen.weight.zeros_dtype && !takes_zeros(weights[0].format) && !takes_zeros(weights[2].format))
    reject("--zeros", "a --format that has zero points", name);
  if (o->quantize_x && !weights[2].format && !o->spec.weight_dtype)
    reject("--quantize-x", "a --format or a --weight-dtype", name);
}

static void check_surroundings(const problem_spec *spec, bool has_shared_expert) {
  const char *name = operation_names[spec->op];
  if (spec->has_residual && !problem_takes_residual(spec)) reject("--residual", "an operation that has one", name);
  if (spec->norm && (!problem_takes_residual(spec) || spec->op == OP_MOE))
    reject("--norm", "an operation that has one", name);
  if (spec->ungated && !problem_has_down(spec) && spec->op != OP_LINEAR)
    reject("--no-gate", "linear or a whole layer", name);
  if (has_shared_expert && spec->op != OP_MOE_BLOCK) reject("--shared", "moe_block", name);
}

static void settle(options *o, overrides chosen) {
  settle_formats(o, chosen);
  check_surroundings(&o->spec, chosen.has_shared_expert);
  const bool has_experts = problem_has_experts(&o->spec) || o->spec.op == OP_ROUTE;
  if (chosen.shape.count) set_shape(o, chosen.shape);
  if (!o->shape_name[0]) set_model(o, has_experts ? "granite-3.0-1b-a400m" : "llama-3.2-1b");
  if (chosen.experts.count) o->spec.experts = chosen.experts.values[0], o->spec.top_k = chosen.experts.values[1];
  if (has_experts && !o->spec.experts) reject("--model", "one with experts, or else --experts", o->shape_name);
  if (!has_experts) o->spec.experts = o->spec.top_k = 0;
  if (chosen.has_shared_expert) o->spec.shared_n = o->spec.n;
  if (o->spec.op == OP_HADAMARD) settle_order(&o->spec);
  if (chosen.activation >= 0) o->spec.activation.function = chosen.activation;
  o->spec.layout = chosen.layout >= 0      ? (weight_layout)chosen.layout
                   : o->spec.op == OP_GEMM ? LAYOUT_TRANSPOSED
                                           : LAYOUT_SEPARATE;
  if (o->spec.op == OP_GEMM && o->spec.layout != LAYOUT_SEPARATE && o->spec.layout != LAYOUT_TRANSPOSED)
    reject("--layout", "separate or transposed for gemm", layout_names[o->spec.layout]);
  if (!o->tier) return;
  const ffn_device device = o->tier >= FFN_TIER_PORTABLE ? FFN_DEVICE_GPU : FFN_DEVICE_CPU;
  if (o->device != ANY_DEVICE && o->device != device)
    reject("--tier", "a tier of the device that --device names", ffn_tier_name(o->tier));
  o->device = device;
}

options parse_options(int argc, char **argv) {
  options o = {.spec = {.op = OP_MLP, .dtype = FFN_BFLOAT16, .alpha = 1, .seed = 1},
               .tokens = {4, {1, 4, 8, 16}},
               .threads = {1, {0}},
               .device = ANY_DEVICE,
               .seconds = 1};
  overrides chosen = {.activation = -1, .layout = -1, .weight.has_tensor_scale = true};
  for (int i = 1; i < argc; i++) {
    char *word = argv[i], *equals = strchr(word, '=');
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) print_help();
    if (strcmp(word, "--version") == 0) exit(printf("ffnkit %s\n", ffn_version()) < 0);
    if (set_switch(&o, &chosen, word)) continue;
    if (word[0] != '-') {
      o.spec.op = (operation)choose("operation", word, operation_names, OP_COUNT);
    } else {
      if (equals) *equals = 0;
      set_option(&o, &chosen, word, equals ? equals + 1 : i + 1 < argc ? argv[++i] : "");
    }
  }
  settle(&o, chosen);
  return o;
}
