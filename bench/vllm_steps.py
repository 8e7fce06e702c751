"""Times vLLM's decoding steps and prompts on a checkpoint. Run it with and without FFNKIT_VLLM=1."""

import argparse
import statistics
import time

from vllm import LLM, SamplingParams

SHORT_PROMPT, FEW_STEPS, MANY_STEPS = 16, 8, 72
LONGEST_GRAPH = 512  # vLLM's default


def milliseconds(engine: LLM, batch: int, length: int, steps: int) -> float:
    prompts = [{"prompt_token_ids": [index + position for position in range(length)]} for index in range(batch)]
    settings = SamplingParams(max_tokens=steps, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    engine.generate(prompts, settings, use_tqdm=False)
    return (time.perf_counter() - start) * 1e3


def step_milliseconds(engine: LLM, batch: int) -> float:
    """The difference between two generations leaves out their prompts."""
    few, many = (
        min(milliseconds(engine, batch, SHORT_PROMPT, steps) for _ in range(3)) for steps in (FEW_STEPS, MANY_STEPS)
    )
    return (many - few) / (MANY_STEPS - FEW_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 64, 256])
    parser.add_argument("--prompts", nargs="+", type=int, default=[512, 768, 4096, 8192])
    parser.add_argument("--attention-backend")
    options = parser.parse_args()

    longest = max(*options.prompts, SHORT_PROMPT) + MANY_STEPS
    graphs = [*options.batches, *(length for length in options.prompts if length <= LONGEST_GRAPH)]
    engine = LLM(
        options.model,
        skip_tokenizer_init=True,
        max_model_len=longest,
        max_num_seqs=max(options.batches),
        max_num_batched_tokens=max(longest, SHORT_PROMPT * max(options.batches)),
        enable_prefix_caching=False,
        attention_backend=options.attention_backend,
        compilation_config={"cudagraph_capture_sizes": graphs},
    )
    for batch in options.batches:
        print(f"A step at batch {batch}: {step_milliseconds(engine, batch):.2f} ms", flush=True)
    for length in options.prompts:
        samples = [milliseconds(engine, 1, length, 1) for _ in range(4)]
        print(f"A prompt of {length}: {statistics.median(samples[1:]):.1f} ms", flush=True)


if __name__ == "__main__":
    main()
