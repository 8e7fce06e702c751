"""quantize: that it rounds to nearest, at any magnitude, and what it refuses."""

import ffnkit
import numpy as np
import pytest
import torch
from quantized_weights import as_numpy

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
CODES = {
    "int4": torch.arange(-8, 8),
    "int8": torch.arange(-127, 128),
    "fp8": torch.cat([-E4M3, E4M3]),
    "mxfp4": torch.cat([-E2M1, E2M1]),
}
# The greatest error, as a share of the largest magnitude under the same scale: half the widest step.
ERRORS = {"int4": 1 / 15, "int8": 1 / 254, "fp8": 1 / 28, "mxfp4": 1 / 5, "q8_0": 1 / 225, "q4_0": 1 / 8}
every_format = pytest.mark.parametrize("format", ERRORS)


def spread(per_block, weight):
    rows, columns = weight.block
    return per_block.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[
        ..., : weight.shape[-2], : weight.shape[-1]
    ]


def assert_near(quantized, weight, slack=0.0):
    rows, columns = quantized.block
    largest = torch.nn.functional.max_pool2d(weight.double().abs()[None], (rows, columns), ceil_mode=True)[0]
    bound = ERRORS[quantized.format] * (1 + 2**-7) * spread(largest, quantized) + slack  # a scale is rounded up
    assert ((quantized.dequantize().double() - weight.double()).abs() <= bound).all()


@pytest.mark.parametrize(
    ("format", "columns", "block"),
    [
        *((format, 96, None) for format in CODES),
        ("int4", 101, (1, 40)),
        ("int8", 300, (3, 7)),
        ("int8", 50, (10, 50)),
        ("fp8", 300, (4, 128)),
    ],
)
def test_each_value_gets_the_nearest_code(format, columns, block, dtype, device):
    weight = torch.randn(2, 10, columns).to(dtype)
    quantized = ffnkit.quantize(weight.to(device), format, block=block)
    assert (quantized.format, quantized.shape, quantized.device.type) == (format, weight.shape, device)
    quantized = quantized.to("cpu")
    scales = 2.0 ** (quantized.scales.double() - 127) if format == "mxfp4" else quantized.scales.double()
    choices = spread(scales, quantized)[..., None] * CODES[format]
    least = (choices - weight.double()[..., None]).abs().amin(-1)
    assert ((quantized.dequantize().double() - weight.double()).abs() <= least + 2**-22 * weight.double().abs()).all()
    assert_near(quantized, weight)


def test_fp8_rounds_ties_as_torch_does():
    weight = torch.cat([E4M3, (E4M3[1:] + E4M3[:-1]) / 2, -E4M3])[None]  # whose scale is 1
    assert torch.equal(
        ffnkit.quantize(weight, "fp8").data.view(torch.uint8), weight.to(torch.float8_e4m3fn).view(torch.uint8)
    )


@pytest.mark.parametrize(("columns", "group"), [(1536, 128), (576, 64), (96, 32), (40, 32)])
def test_int4_takes_the_largest_group_that_divides(columns, group):
    assert ffnkit.quantize(torch.ones(2, columns), "int4").block == (1, group)


@every_format
def test_zeros_and_the_least_and_largest_values(format, dtype):
    limits, is_gguf = torch.finfo(dtype), format.startswith("q")
    least, largest = limits.smallest_normal * limits.eps, min(limits.max, 5e5) if is_gguf else limits.max
    sizes = torch.tensor([0, least, 100 * least, limits.smallest_normal, 1, largest / 2], dtype=torch.float64)
    weight = (sizes[:, None] * (2 * torch.rand(6, 64, dtype=torch.float64) - 1)).to(dtype)
    quantized = ffnkit.quantize(weight, format)
    assert not quantized.dequantize()[0].any()
    # Below its least scale, a format can only be as fine as that.
    assert_near(quantized, weight, 127 * 2.0**-25 if is_gguf else 2.0**-128 if format == "mxfp4" else 16 * least)

    extreme = torch.tensor([largest, -largest], dtype=dtype).repeat(1, 32)
    decoded = ffnkit.quantize(extreme, format).dequantize(torch.float32 if is_gguf else dtype)
    assert ((decoded.double() / extreme.double() - 1).abs() <= 0.25).all()


@every_format
def test_any_strides_threads_and_framework_give_the_same(format):
    weight = torch.randn(2, 256, 300).bfloat16().mT[:, ::2]
    expected = torch.stack([ffnkit.quantize(expert.contiguous(), format).dequantize() for expert in weight])
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert torch.equal(ffnkit.quantize(torch.nn.Parameter(weight), format).dequantize(), expected)
    finally:
        torch.set_num_threads(threads)
    assert np.array_equal(ffnkit.quantize(as_numpy(weight), format).dequantize(), expected.numpy())


@every_format
def test_empty_and_meta_weights(format):
    for shape in ((0, 64), (4, 0), (2, 0, 0)):
        assert ffnkit.quantize(torch.ones(shape), format).dequantize().shape == shape
    assert (
        ffnkit.quantize(torch.ones(4, 64, device="meta"), format).nbytes
        == ffnkit.quantize(torch.ones(4, 64), format).nbytes
    )


@every_format
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_the_first_value_that_is_not_finite_is_named(format, value):
    weight = torch.ones(2, 600, 128, dtype=torch.float16)
    weight[1, 300, 70] = weight[1, 599, 0] = float(value)
    with pytest.raises(
        ValueError, match=rf"weight: expected finite values .* got {value} in expert 1, row 300, column 70"
    ):
        ffnkit.quantize(weight, format)


@pytest.mark.parametrize(
    ("weight", "format", "block", "message"),
    [
        (torch.ones(2, 32), "q4_k", None, "format: expected one of int4, int8, fp8, mxfp4, q8_0, q4_0, got 'q4_k'"),
        (torch.ones(32), "int4", None, "weight: expected 2 dimensions, or 3 with experts, got 1"),
        (torch.ones(0, 2, 32), "int4", None, "weight: expected at least 1 expert"),
        (torch.ones(2, 32).double(), "int4", None, "weight: expected dtype float32"),
        (torch.ones(2, 32).to_sparse(), "int4", None, "weight: expected an ordinary dense tensor"),
        (torch.ones(2, 40), "q8_0", None, "weight: expected a multiple of 32 columns in the format q8_0, got 40"),
        (torch.ones(2, 32), "int4", (1, 12), "block: expected a multiple of 8 columns"),
        (torch.ones(2, 64), "mxfp4", (1, 64), "block: expected (1, 32)"),
        (
            torch.full((2, 32), 8 * 65520.0),
            "q4_0",
            None,
            "weight: expected finite values that q4_0 can hold, got 524160",
        ),
        (torch.full((2, 32), -1e7), "q8_0", None, "weight: expected finite values that q8_0 can hold, got -1e+07"),
    ],
)
def test_bad_input_is_named(weight, format, block, message):
    with pytest.raises((ValueError, TypeError)) as error:
        ffnkit.quantize(weight, format, block=block)
    assert str(error.value).startswith(message)
