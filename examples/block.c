// The feed-forward half of a Llama layer in one call: stream += mlp(rms_norm(stream)).
// The stream is float32 and the weights are bfloat16, as in a checkpoint. Nothing is converted by hand.
#include <ffnkit.h>
#include <stdio.h>

enum { TOKENS = 1, HIDDEN = 2, INTERMEDIATE = 3 };
enum { ONE = 0x3f80, TWO = 0x4000, MINUS_ONE = 0xbf80 };  // as bfloat16

int main(void) {
  const uint16_t gain_data[HIDDEN] = {ONE, TWO};
  const uint16_t gate_data[INTERMEDIATE][HIDDEN] = {{ONE, 0}, {0, ONE}, {ONE, ONE}};
  const uint16_t up_data[INTERMEDIATE][HIDDEN] = {{TWO, 0}, {0, TWO}, {ONE, MINUS_ONE}};
  const uint16_t down_data[HIDDEN][INTERMEDIATE] = {{ONE, 0, ONE}, {0, ONE, 0}};
  float stream_data[TOKENS][HIDDEN] = {{3, 3}};

  const ffn_weight gain = ffn_dense_bias(gain_data, FFN_BFLOAT16, HIDDEN);
  const ffn_weight gate = ffn_dense_weight(gate_data, FFN_BFLOAT16, INTERMEDIATE, HIDDEN);
  const ffn_weight up = ffn_dense_weight(up_data, FFN_BFLOAT16, INTERMEDIATE, HIDDEN);
  const ffn_weight down = ffn_dense_weight(down_data, FFN_BFLOAT16, HIDDEN, INTERMEDIATE);
  const ffn_norm norm = {.size = sizeof norm, .kind = FFN_RMS_NORM, .weight = &gain, .epsilon = 1e-5F};
  const ffn_matrix stream = ffn_dense_matrix(stream_data, FFN_FLOAT32, TOKENS, HIDDEN);
  const ffn_mlp_args args = {
      .size = sizeof args,
      .x = stream,
      .norm = &norm,
      .gate = &gate,
      .up = &up,
      .down = &down,
      .residual = stream,
      .out = stream,
  };
  if (ffn_mlp(NULL, &args) != FFN_OK) {
    fprintf(stderr, "%s\n", ffn_last_error());
    return 1;
  }
  printf("stream = %.3f %.3f\n", stream_data[0][0], stream_data[0][1]);
  return 0;
}
