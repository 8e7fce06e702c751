"""Programs, and programs saved by torch.export, depend on all that api.txt lists. Add to it; never take away."""

import inspect
import re
from pathlib import Path

import ffnkit
import pytest
import torch
from ffnkit import _cli
from ffnkit._torch.operators import OPERATORS, QUANTIZED_OPERATORS


def signature(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def public_names():
    for module in (ffnkit, ffnkit.compat):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield signature(path, value) if callable(value) else path
    quantized = [operator.name for operator in QUANTIZED_OPERATORS.values()]
    for name in (*OPERATORS, *quantized, "quantized_linear_backward", "quantize"):
        yield str(getattr(torch.ops.ffnkit, name).default._schema)


def options_of(capsys, *command):
    with pytest.raises(SystemExit):
        _cli._parser().parse_args([*command, "--help"])
    return " ".join(["ffnkit", *command, *sorted(set(re.findall(r"--[a-z-]+\w", capsys.readouterr().out)))])


def test_public_names_are_pinned(capsys):
    commands = [options_of(capsys), options_of(capsys, "info"), options_of(capsys, "compare")]
    assert [*public_names(), *commands] == Path(__file__).with_name("api.txt").read_text().splitlines()
