// One SwiGLU MLP call on the CPU: y = (silu(x Gᵀ) * (x Uᵀ)) Dᵀ.
#include <ffnkit.h>
#include <stdio.h>

enum { TOKENS = 1, HIDDEN = 2, INTERMEDIATE = 3 };

int main(void) {
  const float gate_data[INTERMEDIATE][HIDDEN] = {{1, 0}, {0, 1}, {1, 1}};
  const float up_data[INTERMEDIATE][HIDDEN] = {{2, 0}, {0, 2}, {1, -1}};
  const float down_data[HIDDEN][INTERMEDIATE] = {{1, 0, 1}, {0, 1, 0}};
  const float x[TOKENS][HIDDEN] = {{1, 2}};
  float y[TOKENS][HIDDEN];

  const ffn_weight gate = ffn_dense_weight(gate_data, FFN_FLOAT32, INTERMEDIATE, HIDDEN);
  const ffn_weight up = ffn_dense_weight(up_data, FFN_FLOAT32, INTERMEDIATE, HIDDEN);
  const ffn_weight down = ffn_dense_weight(down_data, FFN_FLOAT32, HIDDEN, INTERMEDIATE);
  const ffn_mlp_args args = {
      .size = sizeof args,
      .x = ffn_dense_matrix(x, FFN_FLOAT32, TOKENS, HIDDEN),
      .gate = &gate,
      .up = &up,
      .down = &down,
      .out = ffn_dense_matrix(y, FFN_FLOAT32, TOKENS, HIDDEN),
  };
  if (ffn_mlp(NULL, &args) != FFN_OK) {
    fprintf(stderr, "%s\n", ffn_last_error());
    return 1;
  }
  printf("y = %.4f %.4f\n", y[0][0], y[0][1]);
  return 0;
}
