"""Starts vLLM in this process, and compares what it generates with a float32 model from transformers."""

import contextlib
import gc
import logging
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.layers import rotary_embedding

PROMPTS = [list(range(3, 15)), [40, 7, 81], list(range(90, 69, -1))]
SETTINGS = {
    "skip_tokenizer_init": True,
    "dtype": "float16",
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,  # so prompts come in chunks, mixed with others' steps
    "kv_cache_memory_bytes": 1 << 23,
    "gpu_memory_utilization": 0.05,
    "enable_prefix_caching": False,
    "enforce_eager": True,
}
# Of a log-probability. A weight that is read wrongly moves one by about 1.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}


@contextlib.contextmanager
def logged():
    """The lines that the plug-in logs meanwhile."""
    lines, logger = [], logging.getLogger("vllm.ffnkit")

    def note(record):  # as a filter, since vLLM removes the handlers when it sets up its own
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)
    try:
        yield lines
    finally:
        logger.removeFilter(note)


def start(folder, **settings):
    """The engine, and its line of the log."""
    gc.collect()  # or the last engine would take this one's process groups with it
    gc.freeze()  # vLLM collects several times as it starts
    destroy_model_parallel()
    rotary_embedding._ROPE_DICT.clear()  # or engines would share a layer, and with it the state of a reload
    with logged() as lines:
        engine = LLM(str(folder), **SETTINGS | settings)
    return engine, "\n".join(lines)


def model_of(engine):
    return engine.apply_model(lambda model: model)[0]


def generate(engine, prompts=PROMPTS):
    """For each prompt, all its tokens, and the log-probability of each after the first."""
    settings = SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=0, logprobs=0, ignore_eos=True)
    is_eager = engine.llm_engine.model_config.enforce_eager
    with torch.compiler.set_stance("force_eager" if is_eager else "default"):  # or vLLM would compile its sampler
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
    results = []
    for each in outputs:
        tokens = [*each.prompt_token_ids, *each.outputs[0].token_ids]
        steps = [*each.prompt_logprobs[1:], *each.outputs[0].logprobs]
        results.append(
            (tokens, torch.tensor([step[token].logprob for step, token in zip(steps, tokens[1:], strict=True)]))
        )
    return results


@torch.no_grad()
def expected_for(reference, tokens, tolerance):
    """With the positions at which rounding cannot change the choice of experts. The models have one layer."""
    top_k = getattr(reference.config, "num_experts_per_tok", None)
    output = reference(torch.tensor([tokens[:-1]]), **({"output_router_logits": True} if top_k else {}))
    scores = output.logits[0].log_softmax(-1)
    is_clear = torch.ones(len(scores), dtype=torch.bool)
    for logits in getattr(output, "router_logits", None) or ():
        is_clear &= -logits.topk(top_k + 1).values.diff()[:, -1] > tolerance / 4
    return scores[range(len(scores)), tokens[1:]], is_clear


def assert_generates_like(engine, reference):
    tolerance = TOLERANCES[engine.llm_engine.model_config.dtype]
    for tokens, found in generate(engine):
        expected, is_clear = expected_for(reference, tokens, tolerance)
        assert is_clear.float().mean() > 0.5
        torch.testing.assert_close(found[is_clear], expected[is_clear], rtol=0, atol=tolerance)


def operations_of(engine):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        generate(engine, PROMPTS[1:2])
    names = {event.name for event in profile.events() if event.name.startswith("ffnkit::")}
    return {name.removeprefix("ffnkit::").removeprefix("quantized_") for name in names}


def operations_dispatched_by(engine):
    """Those that Inductor's code sends through torch's dispatcher when nothing watches."""
    names, call = set(), torch._ops.OpOverload.__call__

    def note_and_call(operator, /, *given, **named):
        names.add(operator.name())
        return call(operator, *given, **named)

    with mock.patch.object(torch._ops.OpOverload, "__call__", note_and_call):
        generate(engine, PROMPTS[1:2])
    return sorted(name for name in names if name.startswith("ffnkit::"))


def runs_a_norm(engine):
    """Whether an MLP is given a vector, in a model that has no biases."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        generate(engine, PROMPTS[1:2])
    shapes = [shape for event in profile.events() if event.name == "ffnkit::mlp" for shape in event.input_shapes]
    return any(len(shape) == 1 for shape in shapes)
