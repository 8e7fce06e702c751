"""The ffnkit command, and real checkpoints."""

import json
import re

import checkpoints
import pytest
import tokenizers
import torch
import transformers
from conftest import HAS_GPU
from ffnkit._cli import main
from safetensors.torch import load_file, save_file
from test_patch import tiny


@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("arguments", "layers", "text"),
    [
        (["--prompt", "What is the capital of France?", "--no-linears"], 30, "Paris"),
        (["--prompt", "What is the capital of France?", "--batch", "2"], 151, "Paris"),
        (["google/flan-t5-small", "--prompt", "translate English to German: How old are you?"], 129, "Wie"),
    ],
    ids=["smollm2-no-linears", "smollm2", "flan-t5"],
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
        (["none.gguf"], "cannot load none.gguf: there is no such file"),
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


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama, with a tokenizer that has one word too many for it."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(100)}, unk_token="w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tiny().save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return tmp_path


def compare(folder, *options):
    return main(["compare", str(folder), "--tokens", "3", "--runs", "1", "--device", "cpu", *options])


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda name, value: ("_orig_mod." + name, value), [], "weights are missing"),
        (lambda name, value: (name.replace("1.mlp.up", "1.mlp.other"), value), [], "1 weights are missing"),
        (lambda name, value: (name, value * torch.nan if "up_proj" in name else value), [], "NaN or infinite"),
        (lambda *same: same, ["--prompt", "w99"], "the tokenizer does not fit the model"),
        (lambda *same: same, ["--prompt", ""], "at least one token"),
        (lambda *same: same, ["--prompt-tokens", "9999"], "but the model takes"),
    ],
)
def test_a_model_that_cannot_be_compared_fails_in_one_line(capsys, folder, spoil, options, message):
    path = folder / "model.safetensors"
    save_file(dict(spoil(name, value.clone()) for name, value in load_file(path).items()), path, {"format": "pt"})
    assert compare(folder, *options) == 1
    assert re.search(f"^ffnkit: .*{message}.*\n\\Z", capsys.readouterr().err, re.MULTILINE)


@pytest.mark.parametrize(
    "saved",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"max_time": 1e-9},
        {"return_dict_in_generate": True},
        {"stop_strings": ["w4"]},
    ],
    ids=str,
)
def test_a_saved_generation_config_does_not_steer_the_comparison(capsys, folder, saved):
    (folder / "generation_config.json").write_text(json.dumps(saved))
    assert compare(folder) == 0
    assert "of 3 positions" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["--batch", str(10**12)], ["--prompt", "caf\udce9"]])
def test_bad_options_are_refused_at_once(capsys, options):
    with pytest.raises(SystemExit):
        main(["compare", *options])
    assert f"argument {options[0]}: expected" in capsys.readouterr().err


@pytest.mark.parametrize("is_stored_packed", [False, True])
def test_quantised_models_are_compared_with_16_bit_ones(capsys, folder, is_stored_packed):
    if is_stored_packed:
        checkpoints.gptq(checkpoints.tiny(vocab_size=99), folder)
        assert compare(folder, "--quantize", "int4") == 1
        assert "is quantised already" in capsys.readouterr().err
    assert compare(folder, *([] if is_stored_packed else ["--quantize", "int4", "--quantize-x"])) == 0
    output = capsys.readouterr().out
    assert "LlamaMLP by ffnkit.mlp with silu, in int4" in output
    assert 0.3 < float(re.search(r"Memory for weights: .* (\S+) times as much", output)[1]) < 0.6
    stock_error, our_error = map(float, re.search(r"RMS error (\S+) stock, (\S+) with", output).groups())
    assert our_error < 1.25 * stock_error if is_stored_packed else our_error > 2 * stock_error


def test_a_format_that_cannot_be_made_fails_in_one_line(capsys, folder):
    assert compare(folder, "--quantize", "int3") == 1
    assert re.search("^ffnkit: --quantize: expected one of int4.*'int3'\n\\Z", capsys.readouterr().err, re.MULTILINE)


def test_info_command(capsys):
    assert main(["info"]) == 0
    assert "cpu: " in capsys.readouterr().out
