// The tables of activations, formats and tiers, as the checks and the public names read them.
#include "core/activations.h"
#include "core/tiers.h"
#include "formats/formats.h"

const ffn_activation_row *ffn_find_activation(int32_t constant) {
#define FUNCTION_ROW(NAME, name) [FFN_##NAME] = {#name, FFN_FUNCTION_##NAME, {.function = FFN_##NAME}},
#define PRESET_ROW(NAME, name, FUNCTION, alpha, gate_limit, up_limit, up_offset) \
  [FFN_##NAME] = {#name, FFN_FUNCTION_##FUNCTION, {FFN_##FUNCTION, alpha, gate_limit, 0, up_limit, up_offset}},
  static const ffn_activation_row rows[FFN_ACTIVATION_COUNT] = {FFN_ACTIVATIONS(FUNCTION_ROW, PRESET_ROW)};
  return constant >= 0 && constant < FFN_ACTIVATION_COUNT ? &rows[constant] : NULL;
}

const char *ffn_activation_name(int32_t function, ffn_activation *defaults) {
  const ffn_activation_row *row = ffn_find_activation(function);
  if (row && defaults) *defaults = row->defaults;
  return row ? row->name : NULL;
}

const char *ffn_dtype_name(ffn_dtype dtype, ffn_pack *pack) {
#define FORMAT_ROW(NAME, name, rows, columns, bytes, scaling) {#name, FFN_##NAME, {rows, columns, bytes}},
  static const struct {
    const char *name;
    ffn_dtype dtype;
    ffn_pack pack;
  } rows[] = {{"int32", FFN_INT32, {1, 1, 4}},
              {"int64", FFN_INT64, {1, 1, 8}},
              {"e8m0", FFN_E8M0, {1, 1, 1}},
              FFN_FORMATS(FORMAT_ROW)};
  for (int i = 0; i < FFN_COUNT(rows); i++) {
    if (rows[i].dtype != dtype) continue;
    if (pack) *pack = rows[i].pack;
    return rows[i].name;
  }
  return NULL;
}

const ffn_tier_row *ffn_tier_at(int index) {
#define TIER_ROW(NAME, name, DEVICE, features) {FFN_TIER_##NAME, #name, FFN_DEVICE_##DEVICE, features},
  static const ffn_tier_row rows[] = {FFN_TIERS(TIER_ROW)};
  return index < FFN_COUNT(rows) ? &rows[index] : NULL;
}

const ffn_tier_row *ffn_find_tier(ffn_tier tier) {
  const ffn_tier_row *row = NULL;
  for (int i = 0; (row = ffn_tier_at(i)) && row->tier != tier;) i++;
  return row;
}

const char *ffn_tier_name(ffn_tier tier) {
  const ffn_tier_row *row = ffn_find_tier(tier);
  return row ? row->name : NULL;
}
