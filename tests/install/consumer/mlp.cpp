// The MLP of examples/mlp.c from C++11, as the second of two experts.
#include <ffnkit.h>

#include <cstdio>

static_assert(FFN_VERSION_NUMBER >= 100, "the version can be tested");

int main() {
  const float gate_data[2][6] = {{}, {1, 0, 0, 1, 1, 1}};
  const float up_data[2][6] = {{}, {2, 0, 0, 2, 1, -1}};
  const float down_data[2][6] = {{}, {1, 0, 1, 0, 1, 0}};
  const float x[] = {1, 2}, share = 1;
  const int32_t id = 1;
  float y[2];
  const ffn_weight gate = ffn_dense_experts(gate_data, FFN_FLOAT32, 2, 3, 2);
  const ffn_weight up = ffn_dense_experts(up_data, FFN_FLOAT32, 2, 3, 2);
  const ffn_weight down = ffn_dense_experts(down_data, FFN_FLOAT32, 2, 2, 3);

  ffn_moe_args args = {};
  args.size = sizeof args;
  args.x = ffn_dense_matrix(x, FFN_FLOAT32, 1, 2);
  args.gate = &gate;
  args.up = &up;
  args.down = &down;
  args.ids = ffn_dense_matrix(&id, FFN_INT32, 1, 1);
  args.weights = ffn_dense_matrix(&share, FFN_FLOAT32, 1, 1);
  args.out = ffn_dense_matrix(y, FFN_FLOAT32, 1, 2);
  if (ffn_moe(nullptr, &args) != FFN_OK) {
    std::fprintf(stderr, "%s\n", ffn_last_error());
    return 1;
  }
  std::printf("y = %.4f %.4f\n", y[0], y[1]);
}
