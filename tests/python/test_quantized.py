"""Quantized itself: its views, its copies, and what it refuses."""

import copy
import pickle
import tracemalloc

import ffnkit
import numpy as np
import pytest
import torch
from ffnkit import Quantized
from quantized_weights import GROUP, KINDS, WITH_ARRAYS, arguments, numpy_weight, random_weight

every_kind = pytest.mark.parametrize("kind", KINDS)
with_arrays = pytest.mark.parametrize("kind", [*WITH_ARRAYS, "q4_k"])
S = np.s_


def storages(weight):
    return {part.untyped_storage().data_ptr() for part in weight.parts if part is not None}


@every_kind
def test_takes_a_checkpoint_as_it_is(kind, device):
    given = arguments(kind, 3, 24, 256)
    tensors = [value for value in given.values() if torch.is_tensor(value)]
    weight = Quantized(**given)
    assert (weight.format, weight.shape, weight.device) == (given["format"], (3, 24, 256), torch.device("cpu"))
    assert weight.nbytes == sum(tensor.nbytes for tensor in tensors)
    assert storages(weight) == {tensor.data_ptr() for tensor in tensors}
    assert weight.to("cpu") is weight and weight.to(device).device.type == device
    for dtype in (torch.float16, torch.bfloat16):
        assert torch.equal(weight.to(device).dequantize(dtype).cpu(), weight.dequantize().to(dtype))
    assert np.array_equal(numpy_weight(given).dequantize(), weight.dequantize().numpy())


@with_arrays
def test_views_copy_nothing(kind, device):
    weight = random_weight(kind, 3, 40, 256, device=device)
    whole = weight.dequantize()
    for index in (1, -1, S[1:], S[::2], S[:, 8:24], S[:, 3:37], S[:, 1::2], S[2, 17::3], S[..., 5:6, :], S[:, 9:9]):
        view = weight[index]
        assert view.shape == whole[index].shape and torch.equal(view.dequantize(), whole[index])
        assert storages(view) <= storages(weight)
    assert torch.equal(weight[0][3:][1::2][2:15:3].dequantize(), whole[0][3:][1::2][2:15:3])
    for chunks, dim in ((2, -2), (3, 1), (2, 0)):
        for piece, expected in zip(weight.chunk(chunks, dim), whole.chunk(chunks, dim), strict=True):
            assert torch.equal(piece.dequantize(), expected)
    assert weight[:, 16:32].nbytes < weight.nbytes * 0.6


@with_arrays
def test_contiguous_keeps_the_values(kind, device):
    given = arguments(kind, 2, 40, 256)
    for weight in (Quantized(**given).to(device), numpy_weight(given)):
        for view in (weight, weight[1], weight[:, 3::2], weight[0, 5:26]):
            tuned = view.contiguous()
            assert (tuned.dequantize() == view.dequantize()).all() and tuned.shape == view.shape
            assert tuned.contiguous() is tuned and tuned.order is None
            assert (tuned.permutation is not None) == ("order" in given)
            if given["format"] in ("gptq", "gptq_v2", "awq"):
                assert tuned.format == "int4"
                assert all(
                    np.asarray(part.cpu() if torch.is_tensor(part) else part).flags.c_contiguous
                    for part in tuned.parts[:3:2]
                )
            elif "order" not in given:
                assert tuned is view


@pytest.mark.parametrize("kind", ["gptq_order", "awq", "int4_order"])
def test_contiguous_can_be_rebuilt_from_its_arrays(kind):
    weight = random_weight(kind, 16, 224).contiguous()  # whose last group is short
    again = Quantized(
        weight.format,
        weight.data,
        weight.scales,
        zeros=weight.zeros,
        block=weight.block,
        permutation=weight.permutation,
    )
    assert weight.block == (1, GROUP) and torch.equal(again.dequantize(), weight.dequantize())


def test_contiguous_keeps_an_order_with_uneven_groups():
    weight = Quantized(**arguments("gptq", 16, 256), order=torch.randint(4, (256,), dtype=torch.int32))
    tuned = weight.contiguous()
    assert tuned.format == "int4" and tuned.order is weight.order
    assert torch.equal(tuned.dequantize(), weight.dequantize())


def test_contiguous_sorts_a_weight_that_is_already_permuted():
    weight = Quantized(**arguments("int4_order", 2, 8, 128), permutation=torch.rand(2, 128).argsort().int())
    for view in (weight, weight[1]):
        assert torch.equal(view.contiguous().dequantize(), view.dequantize())


@pytest.mark.parametrize(("kind", "word"), [("gptq", 0x77777777), ("awq", -0x77777778), ("int4_zeros", -0x77777778)])
def test_contiguous_drops_zero_points_that_are_all_8(kind, word):
    given = arguments(kind, 16, 128)
    given["zeros"].fill_(word)
    weight = Quantized(**given)
    assert weight.contiguous().zeros is None and torch.equal(weight.contiguous().dequantize(), weight.dequantize())
    given["zeros"][-1, -1] += 1
    assert weight.contiguous().zeros is not None


@pytest.mark.parametrize("kind", ["gptq_order", "awq"])
def test_contiguous_takes_little_more_than_its_result(kind):
    weight = numpy_weight(arguments(kind, 8192, 4096))
    tracemalloc.start()
    tuned = weight.contiguous()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.4 * tuned.nbytes
    assert np.array_equal(tuned[::509].dequantize(), weight[::509].dequantize())


def test_an_order_that_only_counts_is_dropped():
    given = arguments("gptq", 8, 224)
    weight = Quantized(**given | {"block": None, "order": torch.arange(224, dtype=torch.int32) // GROUP})
    assert weight.order is None and weight.block == (1, GROUP)
    assert torch.equal(weight.dequantize(), Quantized(**given).dequantize())


def test_columns_leaves_out_padding():
    given = arguments("int4_zeros", 8, 128)
    assert torch.equal(Quantized(**given, columns=123).dequantize(), Quantized(**given).dequantize()[:, :123])
    with pytest.raises(TypeError, match="columns: expected an integer"):
        Quantized(**given, columns=123.0)


def test_arrays_may_have_any_strides(device):
    data, scale = torch.tensor(3, dtype=torch.int8, device=device), torch.tensor(0.5, device=device)
    for experts, rows, columns in [((), 6, 64), ((2,), 1, 64), ((2,), 6, 1)]:
        weight = Quantized("int8", data.expand(*experts, rows, columns), scale.expand(*experts, rows, 1))
        assert (weight.dequantize() == 1.5).all()
    with pytest.raises(ValueError, match=r"weight\.data: expected a stride that is not 0"):
        Quantized("int8", data.expand(2, 6, 64), scale.expand(2, 6, 1)).dequantize()

    given = arguments("int4_zeros", 16, 128)
    turned = Quantized(**given | {name: given[name].T.contiguous().T for name in ("data", "scales", "zeros")})
    assert torch.equal(turned.dequantize(), Quantized(**given).dequantize())
    assert all(part.stride(-1) == 1 for part in turned.contiguous().parts[:3])


@pytest.mark.parametrize("kind", ["gptq_order", "nvfp4", "fp8_e8m0", "q4_k"])
def test_pickles_and_copies(kind):
    given = arguments(kind, 16, 256)
    for weight in (Quantized(**given)[3::2], numpy_weight(given)[3::2]):
        for twin in (pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight)):
            assert type(twin) is Quantized and twin.data is not weight.data
            assert (twin.dequantize() == weight.dequantize()).all()


def indices(*values):
    return torch.tensor(values, dtype=torch.int32).repeat_interleave(256 // len(values))


# The kind of a weight of [16, 256], the argument that is spoilt, how, and the start of the message.
BAD = [
    ("int4", "format", lambda _: "int3", "format: expected one of int4, int8, gptq,"),
    ("int4", "format", lambda _: "int8_packed", "format: expected one of"),
    ("int4", "data", lambda t: t.view(torch.uint8), "data: expected dtype int32 in the format int4, got uint8"),
    ("int4", "data", lambda t: t.tolist(), "data: expected a torch tensor or a NumPy array, got list"),
    ("int4", "data", lambda t: t.flatten(), "data: expected 2 dimensions"),
    ("int4", "data", lambda t: t[:, :-1], "scales: expected a shape that divides the weight's (16, 248) evenly"),
    ("int4", "data", lambda t: t[:8], "scales: expected shape (8, 8), got (16, 8)"),
    ("int4", "scales", lambda t: t[:8], "scales: expected shape (16, 8), got (8, 8)"),
    ("int4", "scales", lambda t: t.T, "scales: expected shape (16, 16), got (8, 16)"),
    ("int4", "scales", lambda t: t[:, :0], "scales: expected a shape that divides"),
    ("int4", "scales", lambda t: t[None], "scales: expected 2 dimensions"),
    ("int4", "scales", lambda t: None, "scales: expected an array in the format int4, got None"),
    ("int4", "scales", lambda t: t.double(), "scales: expected dtype float32 or float16 or bfloat16"),
    ("int4", "scales", lambda t: t.to("meta"), "scales: expected device cpu, like data, got meta"),
    ("int4", "scales", lambda t: t.float().numpy(), "scales: expected a Tensor, like data, got a ndarray"),
    ("int4", "block", lambda _: (1, 64), "scales: expected shape (16, 4), got (16, 8)"),
    ("int4", "block", lambda _: (0, 32), "block: expected sizes from 1"),
    ("int4", "block", lambda _: 32, "block: expected two integers"),
    ("int4", "columns", lambda _: 248, "columns: expected 249 to 256"),
    ("int4", "tensor_scale", lambda _: torch.ones(1), "tensor_scale: expected None in the format int4"),
    ("int4", "permutation", lambda _: indices(0, 1), "permutation: expected each column once"),
    ("int4", "permutation", lambda _: indices(0, 256), "permutation: expected values from 0 to 255, got 256"),
    ("int4_zeros", "zeros", lambda t: t[:1], "zeros: expected shape (2, 4), got (1, 4)"),
    ("int8", "data", lambda t: t.view(torch.uint8), "data: expected dtype int8 or int32"),
    ("int8_tensor", "zeros", lambda t: t.int(), "zeros: expected scales for each row"),
    ("gptq", "zeros", lambda t: None, "zeros: expected an array in the format gptq"),
    ("gptq", "data", lambda t: t[:, :8], "scales: expected shape (4, 8), got (4, 16)"),
    ("gptq", "order", lambda _: indices(0, 4), "order: expected values from 0 to 3, got 4"),
    ("gptq", "order", lambda _: indices(0, -1), "order: expected values from 0 to 3, got -1"),
    ("gptq_order", "order", lambda t: t[:-1], "order: expected shape (256,), got (255,)"),
    ("gptq_order", "order", lambda t: t.long(), "order: expected dtype int32"),
    ("fp8", "data", lambda t: t.view(torch.int8), "data: expected dtype float8_e4m3fn or uint8"),
    ("fp8", "data", lambda t: t.view(torch.float8_e5m2), "data: expected dtype float8_e4m3fn or uint8"),
    ("fp8_block", "block", lambda _: None, "scales: expected a shape that divides"),
    ("mxfp4", "scales", lambda t: t.float(), "scales: expected dtype float8_e8m0fnu or uint8"),
    ("mxfp4", "block", lambda _: (1, 16), "block: expected (1, 32) in the format mxfp4"),
    ("mxfp4_blocks", "data", lambda t: t[..., :8], "data: expected blocks of 16 bytes"),
    ("nvfp4", "tensor_scale", lambda t: t.repeat(2), "tensor_scale: expected shape (1,), got (2,)"),
    ("q4_k", "data", lambda t: t[:, :-1], "data: expected rows of whole q4_k blocks, of 144 bytes, got 143"),
    ("q4_k", "data", lambda t: t.T.contiguous().T, "data: expected rows whose bytes have no gaps"),
    ("q4_k", "scales", lambda _: torch.ones(16, 1), "scales: expected None in the format q4_k"),
]


@pytest.mark.parametrize(("kind", "name", "spoil", "message"), BAD)
def test_bad_arrays_are_named(kind, name, spoil, message):
    given = arguments(kind, 16, 256)
    with pytest.raises((ValueError, TypeError)) as error:
        Quantized(**given | {name: spoil(given.get(name))})
    assert str(error.value).startswith(message)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda w: w[0][0], "index: expected a slice of rows"),
        (lambda w: w[0, :, :128], "index: expected all columns"),
        (lambda w: w[:, ::-1], "index: expected a positive step"),
        (lambda w: w[2], "index: expected one of 2 experts"),
        (lambda w: w[2:], "index: expected at least 1 expert"),
        (lambda w: w[torch.tensor([1])], "index: expected an integer or a slice of experts"),
        (lambda w: w[0, :, :, :], "index: expected at most 3 dimensions"),
        (lambda w: w.chunk(2, -1), "dim: expected the dimension of the rows or the experts"),
        (lambda w: w.to(torch.float16), "device: expected a device"),
        (lambda w: w.dequantize(torch.int8), "dtype: expected dtype float32"),
        (lambda w: ffnkit.linear(torch.ones(256), w), "weight: expected 2 dimensions, got 3"),
        (lambda w: ffnkit.linear(torch.ones(128), w[0]), "weight: expected shape [16, 128]"),
        (lambda w: ffnkit.linear(np.ones(256, "f4"), w[0]), "weight.data: expected a NumPy array, like x"),
        (lambda w: ffnkit.linear(torch.ones(256), w[0].to("meta")), "weight.data: expected device cpu, like x"),
        (lambda w: ffnkit.gemm(torch.ones(1, 16), w[0]), "b: expected a torch tensor or a NumPy array, got Quantized"),
        (
            lambda w: ffnkit.linear(torch.ones(256), w[0], out=w.data.view(torch.float32)[0, 0, :16]),
            "out: expected memory of its own",
        ),
    ],
)
def test_bad_uses_are_named(use, message):
    with pytest.raises((ValueError, TypeError, IndexError)) as error:
        use(random_weight("int4", 2, 16, 256))
    assert str(error.value).startswith(message)


@pytest.mark.parametrize("part", ["data", "scales", "zeros", "order"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.untyped_storage().resize_(t.nbytes - 1),
        lambda t: t.resize_(len(t) - 1, *t.shape[1:]),
        lambda t: t.resize_(*t.shape[:-1], t.shape[-1] - 1),
        lambda t: t.resize_(1, 1, 1),
        lambda t: setattr(t, "data", torch.zeros(t.shape, dtype=torch.uint8)),
    ],
)
def test_arrays_that_change_afterwards_are_named(part, change):
    given = {name: v.clone() if torch.is_tensor(v) else v for name, v in arguments("int4_order", 16, 256).items()}
    if part != "order":
        del given["order"]  # which would be blamed for scales that have lost a column
    weight = Quantized(**given)
    change(given[part])
    for use in (weight.dequantize, lambda: ffnkit.linear(torch.ones(256), weight)):
        with pytest.raises((ValueError, TypeError), match=rf"^weight\.{part}: expected"):
            use()


def test_a_cpu_checks_the_order_at_each_call():
    weight = random_weight("gptq_order", 16, 256)
    weight.order[7] = 4
    with pytest.raises(ValueError, match=r"weight\.order: expected values from 0 to 3, got 4 in column 7"):
        weight.dequantize()
