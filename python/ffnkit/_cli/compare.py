"""ffnkit compare: one model, generating with and without ffnkit."""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ffnkit._cli.contenders import Contenders, megabytes
from ffnkit._cli.errors import CommandError, first_line
from ffnkit._cli.loading import check_length, choose_device, encode, load_tokenizer
from ffnkit._models.packed import weights_of


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Clock:
    """A streamer. generate() hands it the prompt, and then each new token once that has reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())
        if sys.stderr.isatty():
            print(".", end="", file=sys.stderr, flush=True)

    def end(self) -> None:
        if sys.stderr.isatty():
            print(file=sys.stderr)


@dataclass
class _Runs:
    tokens: Tensor
    prompt_seconds: list[float]
    step_seconds: list[float]


def _generate(model: Any, prompts: Tensor, count: int) -> tuple[Tensor, list[float]]:
    """The first row's new tokens, and the seconds that each took."""
    clock = _Clock()
    mask = torch.ones_like(prompts)
    ids = model.generate(
        prompts,
        attention_mask=mask,
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
        num_beams=1,
        streamer=clock,
    )
    return ids[0, -count:], [later - earlier for earlier, later in itertools.pairwise(clock.times)]


def _time_both(models: Contenders, prompts: Tensor, options: argparse.Namespace) -> tuple[_Runs, _Runs]:
    """Takes turns, so that a machine whose speed drifts is as fair to one as to the other."""
    stock, ours = _Runs(prompts[0], [], []), _Runs(prompts[0], [], [])
    for run in range(options.runs + 1):
        for label, runs in (("without", stock), ("with", ours)):
            _progress(f"Generating {label} ffnkit, " + (f"run {run} of {options.runs}" if run else "warming up"))
            model = models.ours if runs is ours else models.stock
            with models.patched() if runs is ours else contextlib.nullcontext():
                runs.tokens, seconds = _generate(model, prompts, options.tokens if run else 2)
            if run:
                runs.prompt_seconds.append(seconds[0])
                runs.step_seconds += seconds[1:]
    return stock, ours


def _logits(model: Any, prompt: Tensor, continuation: Tensor) -> Tensor:
    """What the model predicts at each position of one given continuation.

    Each position's mean is taken out. It changes no probability, yet its rounding noise would swamp the rest.
    """
    if model.config.is_encoder_decoder:
        logits: Tensor = model(prompt, labels=continuation[None]).logits[0]
    else:
        logits = model(torch.cat([prompt, continuation[None, :-1]], 1)).logits[0, -len(continuation) :]
    return logits.float() - logits.float().mean(-1, keepdim=True)


def _rms(difference: Tensor) -> float:
    return float(difference.square().mean().sqrt())


def _print_speed(what: str, tokens: int, stock: list[float], ours: list[float]) -> None:
    if stock:
        before, after = tokens / statistics.median(stock), tokens / statistics.median(ours)
        print(
            f"{what}: {before:.1f} tokens/s stock, {after:.1f} tokens/s with ffnkit, {after / before:.2f} times as fast"
        )


def _check_finite(logits: Tensor, whose: str, dtype: str) -> None:
    if not logits.isfinite().all():
        raise CommandError(f"the logits {whose} are NaN or infinite in {dtype}, so there is nothing to compare")


def _print_logits(models: Contenders, prompt: Tensor, continuation: Tensor, options: argparse.Namespace) -> None:
    stock = _logits(models.stock, prompt, continuation)
    _check_finite(stock, "of the stock model", options.dtype)
    with models.patched() as report:
        ours = _logits(models.ours, prompt, continuation)
    _check_finite(ours, "with ffnkit", options.dtype)
    if not any(report.calls.values()) and not weights_of(models.ours):
        raise CommandError(f"no call ran on ffnkit, so there is nothing to compare\n{report}")
    if report.fallbacks:
        print(report)
    agreed = int((stock.argmax(-1) == ours.argmax(-1)).sum())
    print(
        f"Logits, ffnkit against stock: largest difference {float((ours - stock).abs().max()):.4g}, "
        f"RMS {_rms(ours - stock):.4g}, same top token at {agreed} of {len(stock)} positions"
    )
    if options.dtype == "float32":
        return
    try:
        exact = _logits(models.in_float32(), prompt, continuation)
    except torch.OutOfMemoryError:
        print("Logits against float32: not measured, since the model does not fit in float32")
    else:
        print(
            f"Logits against float32: RMS error {_rms(stock - exact):.4g} stock, {_rms(ours - exact):.4g} with ffnkit"
        )


def _run(models: Contenders, tokenizer: Any, prompt: Tensor, options: argparse.Namespace) -> None:
    first = _logits(models.stock, prompt, prompt[0, -1:])
    _check_finite(first, "of the stock model", options.dtype)  # before the long part
    stock, ours = _time_both(models, prompt.repeat(options.batch, 1), options)
    print(f"\nStock:       {tokenizer.decode(stock.tokens, skip_special_tokens=True)}")
    print(f"With ffnkit: {tokenizer.decode(ours.tokens, skip_special_tokens=True)}\n")
    length = prompt.shape[1]
    _print_speed(f"Prompt of {length}", options.batch * length, stock.prompt_seconds, ours.prompt_seconds)
    _print_speed("Decoding", options.batch, stock.step_seconds, ours.step_seconds)
    before, after = megabytes(models.stock), megabytes(models.ours)
    print(f"Memory for weights: {before:.1f} MB stock, {after:.1f} MB with ffnkit, {after / before:.2f} times as much")
    _print_logits(models, prompt, stock.tokens, options)


def compare(options: argparse.Namespace) -> None:
    device = choose_device(options.device)
    models = Contenders(options, device)
    tokenizer, report = load_tokenizer(options.model), models.first_report
    prompt = encode(tokenizer, models.stock, options).to(device)
    check_length(models.stock, prompt, options.tokens)
    print(f"{options.model}, {options.dtype}, {device}, batch {options.batch}\n{report}", flush=True)
    if models.is_packed:
        print(f"Stock is transformers, on the same weights decoded to {options.dtype}", flush=True)
    if not report.replaced:
        raise CommandError("there is nothing to compare" + ("" if options.linears else "; leave out --no-linears"))

    try:
        with torch.inference_mode():
            _run(models, tokenizer, prompt, options)
    except (CommandError, BrokenPipeError):
        raise
    except Exception as error:  # each model's code raises its own kinds, and torch has no one kind for a lack of memory
        raise CommandError(f"cannot run {options.model}: {first_line(error)}") from None
