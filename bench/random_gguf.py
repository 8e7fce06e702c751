"""Writes a float16 GGUF model of Llama-3.2-1B's shape, with random weights and no tokenizer, for llama-bench.

llama-quantize gives it any other format.
"""

import argparse

import gguf
import numpy as np

WIDTH, HEAD_WIDTH, KEY_WIDTH = 2048, 64, 512
EXPERT_WIDTH, CHOSEN = 768, 8  # as in Qwen3-30B-A3B
VALUES = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)


def layer_shapes(experts: int) -> dict[str, tuple[int, ...]]:
    attention = {"attn_q": WIDTH, "attn_k": KEY_WIDTH, "attn_v": KEY_WIDTH, "attn_output": WIDTH}
    shapes: dict[str, tuple[int, ...]] = {name: (rows, WIDTH) for name, rows in attention.items()}
    shapes |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    if not experts:
        return shapes | {"ffn_gate": (4 * WIDTH, WIDTH), "ffn_up": (4 * WIDTH, WIDTH), "ffn_down": (WIDTH, 4 * WIDTH)}
    first, last = (experts, EXPERT_WIDTH, WIDTH), (experts, WIDTH, EXPERT_WIDTH)
    return shapes | {
        "ffn_gate_inp": (experts, WIDTH),
        "ffn_gate_exps": first,
        "ffn_up_exps": first,
        "ffn_down_exps": last,
    }


def values_for(name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name.endswith("norm"):
        return np.ones(shape, np.float32)
    return np.resize(VALUES, shape).astype(np.float32 if name.endswith("_inp") else np.float16, copy=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--experts", type=int, default=0, help=f"in place of each MLP; a token takes {CHOSEN}")
    options = parser.parse_args()

    model = gguf.GGUFWriter(options.path, "llama", use_temp_file=True)
    model.add_tokenizer_model("none")
    model.add_vocab_size(options.vocabulary)
    model.add_block_count(options.layers)
    model.add_context_length(8192)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(EXPERT_WIDTH if options.experts else 4 * WIDTH)
    model.add_head_count(WIDTH // HEAD_WIDTH)
    model.add_head_count_kv(KEY_WIDTH // HEAD_WIDTH)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_expert_count(options.experts)
    model.add_expert_used_count(min(options.experts, CHOSEN))

    shapes: dict[str, tuple[int, ...]] = {"token_embd": (options.vocabulary, WIDTH), "output_norm": (WIDTH,)}
    for layer in range(options.layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes(options.experts).items()}
    for name, shape in shapes.items():
        model.add_tensor(f"{name}.weight", values_for(name, shape))
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


if __name__ == "__main__":
    main()
