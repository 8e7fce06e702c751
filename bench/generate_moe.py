"""Times generate() on a random model of Qwen3-30B-A3B's shape, with transformers' default experts and with ffnkit."""

import argparse
import time

import ffnkit
import torch
import transformers


def tokens_per_second(
    model: transformers.PreTrainedModel, prompt: torch.Tensor, tokens: int, **options: object
) -> float:
    seconds = []
    for _ in range(4):  # the first also warms up
        start = time.perf_counter()
        model.generate(
            prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, pad_token_id=0, **options
        ).cpu()
        seconds.append(time.perf_counter() - start)
    return len(prompt) * tokens / sorted(seconds[1:])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument(
        "--compile", action="store_true", help="also time ffnkit under torch.compile with a static cache"
    )
    options = parser.parse_args()

    config = transformers.Qwen3MoeConfig(num_hidden_layers=options.layers, head_dim=128, norm_topk_prob=True)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompts = [torch.randint(1, config.vocab_size, (batch, 16), device=options.device) for batch in options.batch]
    for prompt in prompts:
        ffnkit.unpatch(model)
        stock = tokens_per_second(model, prompt, options.tokens)
        ffnkit.patch(model)
        ours = tokens_per_second(model, prompt, options.tokens)
        print(
            f"batch {len(prompt)}: default {stock:.1f}, ffnkit {ours:.1f} tokens/s, {ours / stock:.2f} times",
            flush=True,
        )
    if options.compile:
        whole = transformers.CompileConfig(fullgraph=True)
        speed = tokens_per_second(
            model, prompts[0], options.tokens, cache_implementation="static", compile_config=whole
        )
        print(f"batch {len(prompts[0])}: ffnkit compiled, with a static cache, {speed:.1f} tokens/s")


if __name__ == "__main__":
    main()
