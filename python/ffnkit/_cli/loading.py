"""The device, model and prompt that a command asks for, or one line on why it cannot have them."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from ffnkit._cli.errors import CommandError, first_line
from ffnkit._info import list_gpus
from ffnkit._transformers import loading


def choose_device(name: str | None) -> torch.device:
    if name is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise CommandError(f"--device: expected cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    gpus, why_no_more = list_gpus()
    device = torch.device("cuda:0" if name in (None, "cuda") else name)
    if device.index < min(len(gpus), torch.cuda.device_count()):
        return device
    if name is None:
        if torch.cuda.device_count():
            print(f"Using the CPU: {why_no_more}", file=sys.stderr)
        return torch.device("cpu")
    in_torch = f"torch {torch.__version__} finds {torch.cuda.device_count()} GPUs"
    raise CommandError(f"cannot use {name}: {in_torch if device.index < len(gpus) else why_no_more}")


def _use_plain_generation(model: Any) -> None:
    """A saved config may ask for beams, sampling, a time limit or a compiled cache. Only its special tokens count."""
    tokens = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")
    saved = model.generation_config
    model.generation_config = type(saved)(**{name: getattr(saved, name, None) for name in tokens})


@contextlib.contextmanager
def _loading(name: str) -> Iterator[str]:
    """Gives the name with any ~ expanded."""
    library: Any = transformers
    library.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        library.logging.disable_progress_bar()
    path = os.path.expanduser(name)
    is_gguf = name.endswith(".gguf")
    if is_gguf and not os.path.exists(path):
        raise CommandError(f"cannot load {name}: there is no such file")
    if not is_gguf and name.startswith(("/", ".", "~")) and not os.path.isdir(path):
        raise CommandError(f"cannot load {name}: there is no such folder")
    try:
        yield path
    except Exception as error:  # the hub, the file formats and each model's code all raise their own kinds
        raise CommandError(f"cannot load {name}: {first_line(error)}") from None


def load_model(name: str, dtype: torch.dtype, device: torch.device, decode: bool = False) -> Any:
    """Not patched. Quantised layers stay packed, unless `decode`."""
    with _loading(name) as path:
        model = loading.load_model(path, {"dtype": dtype}, decode)[0]
        if not model.can_generate():
            raise ValueError(f"a {type(model).__name__} does not generate text")
        _use_plain_generation(model)
        return model.to(device).eval()


def load_tokenizer(name: str) -> Any:
    library: Any = transformers
    with _loading(name) as path:
        if os.path.isfile(path):
            return library.AutoTokenizer.from_pretrained(os.path.dirname(path) or ".", gguf_file=os.path.basename(path))
        return library.AutoTokenizer.from_pretrained(path)


def encode(tokenizer: Any, model: Any, options: argparse.Namespace) -> Tensor:
    try:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": options.prompt}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        else:
            ids = tokenizer(options.prompt)["input_ids"]
    except Exception as error:  # a chat template is a program
        raise CommandError(f"--prompt: the tokenizer failed: {first_line(error)}") from None
    if not ids:
        raise CommandError("--prompt: expected at least one token, got none")
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if max(ids) >= vocabulary:
        raise CommandError(f"the tokenizer does not fit the model: it gave token {max(ids)}, of only {vocabulary}")
    length = options.prompt_tokens or len(ids)
    return torch.tensor(ids).repeat(length // len(ids) + 1)[None, -length:]


def check_length(model: Any, prompt: Tensor, tokens: int) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and prompt.shape[1] + tokens > limit:
        raise CommandError(f"the prompt and --tokens come to {prompt.shape[1] + tokens}, but the model takes {limit}")
