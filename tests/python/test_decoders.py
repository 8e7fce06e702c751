"""Each format's decoder against its owner's own code, on random bytes and on real weights."""

import hashlib
import random

import ffnkit
import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import MXFP4PackedCompressor, NVFP4PackedCompressor, PackedQuantizationCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from ffnkit import Quantized
from quantized_weights import GGUF, arguments, random_bytes

N, K = 44, 512
real = pytest.mark.checkpoint
sources = pytest.mark.parametrize("source", ["random", pytest.param("real", marks=real)])


@pytest.fixture(scope="module")
def smollm2():
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), "pt") as file:
        return file.get_tensor("model.layers.3.mlp.down_proj.weight")[:N, :K].float().contiguous()


@pytest.fixture
def trained(request, source):
    """None where the test is to use random bytes."""
    return request.getfixturevalue("smollm2") if source == "real" else None


def assert_decodes(weight, expected, device, ulps=1):
    actual, expected = weight.to(device).dequantize().cpu().numpy(), np.asarray(expected)
    assert expected.dtype == np.float32 and actual.shape == expected.shape
    finite = np.isfinite(expected)
    assert finite.mean() > 0.5
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], ulps)


# ---- gguf ----


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.removeprefix("gguf_").upper()]


@pytest.mark.parametrize("name", GGUF)
def test_gguf_on_random_bytes(name, device):
    elements, size = gguf.GGML_QUANT_SIZES[gguf_type(name)]
    data = random_bytes(4 * N, K // elements * size)  # scales too, with their NaN and subnormal numbers
    with np.errstate(all="ignore"):
        assert_decodes(Quantized(name, data), gguf.dequantize(data.numpy(), gguf_type(name)), device)


@real
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "gguf_mxfp4"])  # all that gguf can write
def test_gguf_on_real_weights(name, smollm2, device):
    data = gguf.quantize(smollm2.numpy(), gguf_type(name))
    assert_decodes(Quantized(name, torch.from_numpy(data)), gguf.dequantize(data, gguf_type(name)), device)


@sources
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantize_writes_the_same_bytes_as_gguf(name, trained):
    # Few bits make ties, and the factors reach subnormal scales.
    weight = torch.randn(N, K).bfloat16().float() * torch.logspace(-9, 4, N)[:, None] if trained is None else trained
    assert np.array_equal(ffnkit.quantize(weight, name).data, gguf.quantize(weight.numpy(), gguf_type(name)))


# ---- compressed-tensors ----


def calibrated(weight, args, global_scale=None):
    """The scales and zero points of each group of columns."""
    groups = weight.unflatten(1, (-1, args.group_size or K))
    return calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale)


@sources
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, None])
def test_packed_integers(bits, symmetric, group, trained, device):
    strategy = "group" if group else "channel"
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy=strategy, group_size=group)
    scheme, groups = QuantizationScheme(targets=["Linear"], weights=args), K // (group or K)
    if trained is None:
        state = {
            "weight_packed": random_bytes(N, K * bits // 8).view(torch.int32),
            "weight_shape": torch.tensor([N, K]),
        }
        state["weight_scale"] = torch.randn(N, groups).bfloat16()
        if not symmetric:
            state["weight_zero_point"] = random_bytes(-(-N * bits // 32), 4 * groups).view(torch.int32)
    else:
        scale, zero = calibrated(trained, args)
        given = {"weight": trained, "weight_scale": scale.half(), "weight_zero_point": zero}
        state = PackedQuantizationCompressor.compress(given, scheme)
    weight = Quantized(
        f"int{bits}", state["weight_packed"], state["weight_scale"], zeros=state.get("weight_zero_point")
    )
    widened = state | {"weight_scale": state["weight_scale"].float()}
    assert_decodes(weight, PackedQuantizationCompressor.decompress(widened, scheme)["weight"], device)


@sources
@pytest.mark.parametrize("strategy", ["channel", "tensor"])
def test_int8_in_bytes(strategy, trained, device):
    args, rows = (
        QuantizationArgs(num_bits=8, symmetric=False, strategy=strategy),
        (N, 1) if strategy == "channel" else (1,),
    )
    if trained is None:
        data, scale, zero = random_bytes(N, K).view(torch.int8), torch.rand(rows), random_bytes(*rows).view(torch.int8)
    else:
        lines = trained.view(rows[0], -1)
        scale, zero = calculate_qparams(lines.amin(1).view(rows), lines.amax(1).view(rows), args)
        data = quantize(trained, scale, zero, args, torch.int8)
    assert_decodes(Quantized("int8", data, scale, zeros=zero), dequantize(data, scale, zero, args), device)


@sources
def test_nvfp4(trained, device):
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    if trained is None:
        data, scales = random_bytes(N, K // 2), random_bytes(N, K // 16).view(torch.float8_e4m3fn)
        global_scale = torch.tensor([1234.5])
    else:
        global_scale = generate_gparam(trained.min(), trained.max())
        scale, _ = calibrated(trained, scheme.weights, global_scale)
        given = {"weight": trained, "weight_scale": scale, "weight_global_scale": global_scale}
        state = NVFP4PackedCompressor.compress(given, scheme)
        data, scales = state["weight_packed"], state["weight_scale"]
    codes = unpack_fp4_from_uint8(data, N, K, torch.float32)
    expected = dequantize(codes, scales.float(), args=scheme.weights, global_scale=global_scale, dtype=torch.float32)
    assert_decodes(Quantized("nvfp4", data, scales, tensor_scale=1 / global_scale), expected, device, ulps=3)


@real
def test_mxfp4_of_compressed_tensors(smollm2, device):
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    scale, _ = calibrated(smollm2, scheme.weights)
    state = MXFP4PackedCompressor.compress({"weight": smollm2, "weight_scale": scale}, scheme)
    expected = MXFP4PackedCompressor.decompress(state, scheme)["weight"].float()  # bfloat16 holds these exactly
    assert_decodes(Quantized("mxfp4", state["weight_packed"], state["weight_scale"]), expected, device)
    assert_decodes(ffnkit.quantize(smollm2, "mxfp4"), expected, device)


# ---- transformers and torch ----


def test_mxfp4_of_gpt_oss(device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = random_bytes(2, N, K // 32, 16), random_bytes(2, N, K // 32)
    scales[0, 0, :2] = torch.tensor([0, 255])
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float64).mT.float()
    assert_decodes(Quantized("mxfp4", blocks, scales), expected, device)
    assert_decodes(Quantized("mxfp4", blocks, scales.view(torch.float8_e8m0fnu)), expected, device)


@sources
@pytest.mark.parametrize("block", [(N, K), (1, K), (32, 96)])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu], ids=str)
def test_fp8(block, scale_dtype, trained, device):
    shape = -(-N // block[0]), -(-K // block[1])
    data = random_bytes(N, K).view(torch.float8_e4m3fn) if trained is None else (64 * trained).to(torch.float8_e4m3fn)
    scales = random_bytes(*shape).view(scale_dtype) if scale_dtype.itemsize == 1 else torch.randn(shape).to(scale_dtype)
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:N, :K]
    assert_decodes(Quantized("fp8", data, scales, block=block), data.float() * spread, device)


def test_every_byte_of_fp8_under_every_exponent(device):
    data, scales = torch.arange(256, dtype=torch.uint8).repeat(256, 1), torch.arange(256, dtype=torch.uint8)[:, None]
    expected = data.view(torch.float8_e4m3fn).float() * scales.view(torch.float8_e8m0fnu).float()
    assert_decodes(Quantized("fp8", data, scales), expected, device)


# ---- bitsandbytes ----


@sources
@pytest.mark.parametrize("size", [64, 128])
def test_nf4(size, trained, device):
    from bitsandbytes import functional

    data, state = functional.quantize_4bit(
        torch.randn(N, K) if trained is None else trained, blocksize=size, quant_type="nf4"
    )
    if trained is None:
        data = random_bytes(*data.shape)
    weight = Quantized("nf4", data.view(N, K // 2), state.absmax.view(N, K // size))
    assert_decodes(weight, functional.dequantize_4bit(data, state), device)


# ---- GPTQModel ----
# It brings too many packages to be a requirement. So digests record what version 7.7 gives for some fixed bytes, and
# where it is installed it is asked itself.

DIGESTS = {"gptq": "f4d7d0795c76f194", "gptq_v2": "01aebe78445c21d4", "awq": "0ff4628e3880a7de"}


def fixed_arguments(format):
    source = random.Random(0)

    def fixed(like):
        return torch.frombuffer(bytearray(source.randbytes(like.nbytes)), dtype=like.dtype).view(like.shape)

    given = arguments(format, 64, K)
    given |= {"data": fixed(given["data"]), "zeros": fixed(given["zeros"])}
    given["scales"] = (fixed(given["scales"].short()) / 2**20).half()
    if format != "awq":
        given["order"] = (torch.arange(K, dtype=torch.int32) * 77 + 5) % K // 64
    return given


def digest(values):
    return hashlib.sha256((values + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]  # with one sign of zero


@pytest.mark.parametrize("format", DIGESTS)
def test_gptq_and_awq_as_recorded(format, device):
    assert digest(Quantized(**fixed_arguments(format)).to(device).dequantize().cpu()) == DIGESTS[format]


def decoded_by_gptqmodel(format, data, scales, zeros, block, order=None):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    if format == "awq":
        return dequantize_gemm(data, zeros, scales.float(), 4, block[1]).T
    layer = TorchLinear(
        bits=4, group_size=block[1], sym=False, desc_act=True, in_features=K, out_features=data.shape[1]
    )
    layer.qweight, layer.qzeros, layer.scales, layer.g_idx = data, zeros.clone(), scales.float(), order
    if format == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
    return super(TorchLinear, layer).dequantize_weight().T


@pytest.mark.parametrize("format", DIGESTS)
def test_the_record_is_gptqmodels(format):
    pytest.importorskip("gptqmodel")
    assert digest(decoded_by_gptqmodel(**fixed_arguments(format))) == DIGESTS[format]
