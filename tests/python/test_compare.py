"""The ffnkit command, and real checkpoints."""

import re

import pytest
from conftest import HAS_GPU
from ffnkit._cli import main


@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("arguments", "layers", "text"),
    [
        (["--prompt", "What is the capital of France?"], 30, "Paris"),
        (["--prompt", "What is the capital of France?", "--linears", "--batch", "2"], 151, "Paris"),
        (["google/flan-t5-small", "--prompt", "translate English to German: How old are you?"], 16, "Wie"),
    ],
    ids=["smollm2", "smollm2-linears", "flan-t5"],
)
def test_real_checkpoints(device, capsys, arguments, layers, text):
    assert main(["compare", *arguments, "--device", device, "--tokens", "12", "--runs", "1"]) == 0
    output = capsys.readouterr()
    assert f"replaced {layers} of {layers} layers" in output.out
    assert re.search(f"Stock: .*{text}", output.out) and re.search(f"With ffnkit: .*{text}", output.out)
    assert re.search(r"Decoding: [\d.]+ tokens/s stock, [\d.]+ tokens/s with ffnkit", output.out)
    stock_error, our_error = map(float, re.search(r"RMS error (\S+) stock, (\S+) with", output.out).groups())
    assert 0 < our_error < 1.25 * stock_error
    assert "run 1 of 1" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/folder"], "cannot load ./no/such/folder: there is no such folder"),
        (["{folder}"], "cannot load"),
        (["not a model's name"], "cannot load"),
        (["--device", "tpu"], "--device: expected cpu, cuda or cuda:N"),
        (["--device", "cuda:63" if HAS_GPU else "cuda"], "cannot use cuda"),
    ],
)
def test_failures_are_one_line(capsys, tmp_path, arguments, message):
    assert main(["compare", *(argument.format(folder=tmp_path) for argument in arguments)]) == 1
    error = capsys.readouterr().err
    assert error.startswith(f"ffnkit: {message}") and error.count("\n") == 1


def test_info_command(capsys):
    assert main(["info"]) == 0
    assert "cpu: " in capsys.readouterr().out
