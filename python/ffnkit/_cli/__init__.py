"""The ffnkit command."""

import argparse
import importlib.util
import io
import os
import sys
from collections.abc import Sequence

from ffnkit import __version__, info
from ffnkit._cli.errors import CommandError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1 << 24:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {1 << 24}, got {text!r}")
    return int(text)


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"expected text in the terminal's encoding, got {text!a}") from None
    return text


def _parser() -> argparse.ArgumentParser:
    # No abbreviations, since a new option could take one away.
    parser = argparse.ArgumentParser(
        prog="ffnkit", description="Fast feed-forward kernels for language models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ffnkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the devices present and the kernels that they run")
    summary = "generate text with and without ffnkit, and compare speed, memory and logits"
    compare = commands.add_parser("compare", help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
    compare.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        help="a Hugging Face name, folder or .gguf file (default %(default)s)",
    )
    compare.add_argument("--prompt", type=_text, default="Explain why the sky is blue.", help="(default %(default)r)")
    compare.add_argument("--prompt-tokens", type=_positive, metavar="N", help="repeat or cut the prompt to this length")
    compare.add_argument("--tokens", type=_positive, default=32, metavar="N", help="tokens to generate (default 32)")
    compare.add_argument("--batch", type=_positive, default=1, metavar="N", help="copies of the prompt (default 1)")
    compare.add_argument("--runs", type=_positive, default=3, metavar="N", help="timed runs of each (default 3)")
    compare.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    compare.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="(default bfloat16)"
    )
    compare.add_argument(
        "--linears", action=argparse.BooleanOptionalAction, default=True, help="take the model's other projections too"
    )
    compare.add_argument("--quantize", metavar="FORMAT", help="round the model to a format first, such as int4 or q4_0")
    compare.add_argument("--quantize-x", action="store_true", help="permit rounding quantised layers' inputs to 8 bits")
    return parser


def _compare(options: argparse.Namespace) -> None:
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise CommandError(f"compare needs {package}, which is not installed; run: pip install torch transformers")
    from ffnkit._cli.compare import compare

    compare(options)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "info":
            print(info())
        else:
            _compare(options)
    except CommandError as error:
        print(f"ffnkit: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # its reader has had enough
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        return 141
    except KeyboardInterrupt:
        return 130
    return 0
