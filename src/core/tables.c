// The tables of activations, formats and tiers, as the checks and the public names read them.
#include "core/activations.h"
#include "core/tiers.h"
#include "formats/formats.h"

const ffn_activation_row *ffn_find_activation(int32_t constant) {
#define FUNCTION_ROW(NAME, name, common) [FFN_##NAME] = {#name, FFN_FUNCTION_##NAME, {.function = FFN_##NAME}},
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

const char *ffn_dtype_name(ffn_dtype dtype, int32_t *bits) {
#define FORMAT_ROW(NAME, name, bits, native) [FFN_##NAME] = {#name, bits},
  static const struct {
    const char *name;
    int32_t bits;
  } rows[] = {[FFN_INT32] = {"int32", 32}, [FFN_INT64] = {"int64", 64}, FFN_FORMATS(FORMAT_ROW)};
  if (dtype < 0 || dtype >= FFN_COUNT(rows)) return NULL;
  if (bits && rows[dtype].name) *bits = rows[dtype].bits;
  return rows[dtype].name;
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
