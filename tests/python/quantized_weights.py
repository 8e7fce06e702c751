"""Quantised weights of every kind, made from random bytes, with values of about K^-0.5."""

import ml_dtypes
import torch
from ffnkit import Quantized

# The elements and bytes of a block, where its float16 scales lie, and the spread of its values when those are 1.
GGUF = {
    "q8_0": (32, 34, [0], 74),
    "q4_0": (32, 18, [0], 5),
    "q4_1": (32, 20, [0, 2], 9),
    "q5_0": (32, 22, [0], 9),
    "q5_1": (32, 24, [0, 2], 18),
    "q2_k": (256, 84, [80, 82], 15),
    "q3_k": (256, 110, [108], 40),
    "q4_k": (256, 144, [0, 2], 300),
    "q5_k": (256, 176, [0, 2], 600),
    "q6_k": (256, 210, [208], 1400),
    "iq4_nl": (32, 18, [0], 70),
    "iq4_xs": (256, 136, [0], 1300),
    "gguf_mxfp4": (32, 17, [], 6),
}
WITH_ARRAYS = [
    *("int4", "int4_zeros", "int4_order", "int8", "int8_zeros", "int8_tensor", "int8_packed", "int8_order"),
    *("gptq", "gptq_order", "gptq_v2", "awq", "awq_order"),
    *("fp8", "fp8_tensor", "fp8_block", "fp8_e8m0", "mxfp4", "mxfp4_blocks", "nvfp4", "nf4"),
]
KINDS = [*WITH_ARRAYS, *GGUF]
GROUP = 64


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def arguments(kind, *shape):
    """Those of Quantized, as a checkpoint would hold them."""
    *experts, n, k = shape
    groups = -(-k // GROUP)

    def scales(spread, *sizes):
        return (torch.rand((*experts, *sizes)) + 0.5) / (spread * k**0.5)

    def exponents(spread, *sizes):
        return (scales(spread, *sizes).log2() + 127.5).to(torch.uint8)

    def some_bytes(*sizes):
        return random_bytes(*experts, *sizes)

    def words(rows, columns):
        return some_bytes(rows, 4 * columns).view(torch.int32)

    def e4m3():
        return torch.randn(shape).to(torch.float8_e4m3fn)

    def gguf():
        elements, size, places, spread = GGUF[kind]
        blocks = some_bytes(n, k // elements, size)
        for place in places:
            blocks[..., place : place + 2] = scales(spread, n, k // elements, 1).half().view(torch.uint8)
        if not places:
            blocks[..., 0] = exponents(spread, n, k // elements)
        return {"format": kind, "data": blocks.flatten(-2)}

    def of(format, data, scales, **keywords):
        return {"format": format, "data": data, "scales": scales, **keywords}

    def grouped(format, data, zeros, spread=7):
        sizes = (n, groups) if format.startswith("int") else (groups, n)
        return of(format, data, scales(spread, *sizes).half(), zeros=zeros, block=(1, GROUP))

    def int8():
        return some_bytes(n, k).view(torch.int8)

    makers = {
        "int4": lambda: of("int4", words(n, k // 8), scales(5, n, k // 32).bfloat16()),
        "int4_zeros": lambda: grouped("int4", words(n, k // 8), words(-(-n // 8), groups)),
        "int8": lambda: of("int8", int8(), scales(74, n, 1)),
        "int8_zeros": lambda: grouped("int8", int8(), some_bytes(n, groups).view(torch.int8), 100),
        "int8_tensor": lambda: of("int8", int8(), scales(100, 1), zeros=some_bytes(1).view(torch.int8)),
        "int8_packed": lambda: grouped("int8", words(n, k // 4), words(-(-n // 4), groups), 100),
        "gptq": lambda: grouped("gptq", words(k // 8, n), words(groups, n // 8)),
        "gptq_v2": lambda: grouped("gptq_v2", words(k // 8, n), words(groups, n // 8)),
        "awq": lambda: grouped("awq", words(k, n // 8), words(groups, n // 8)),
        "fp8": lambda: of("fp8", e4m3(), scales(1, n, 1).bfloat16()),
        "fp8_tensor": lambda: of("fp8", e4m3(), scales(1)),
        "fp8_block": lambda: of("fp8", e4m3(), scales(1, -(-n // 16), -(-k // 96)), block=(16, 96)),
        "fp8_e8m0": lambda: of("fp8", e4m3(), exponents(1, n, k // 32).view(torch.float8_e8m0fnu)),
        "mxfp4": lambda: of("mxfp4", some_bytes(n, k // 2), exponents(3, n, k // 32)),
        "mxfp4_blocks": lambda: of("mxfp4", some_bytes(n, k // 32, 16), exponents(3, n, k // 32)),
        "nvfp4": lambda: of(
            "nvfp4", some_bytes(n, k // 2), scales(0.01, n, k // 16).to(torch.float8_e4m3fn), tensor_scale=scales(20)
        ),
        "nf4": lambda: of("nf4", some_bytes(n, k // 2), scales(0.5, n, k // 64)),
    }
    if kind.endswith("_order"):
        base = {"int4_order": "int4_zeros", "int8_order": "int8_packed"}.get(kind, kind.removesuffix("_order"))
        return makers[base]() | {"order": (torch.rand(*experts, k).argsort() // GROUP).int()}
    return makers.get(kind, gguf)()


def random_weight(kind, *shape, device="cpu"):
    return Quantized(**arguments(kind, *shape)).to(device)


def as_numpy(tensor):
    """With the types of ml_dtypes where NumPy has none."""
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.numpy()
    return tensor.view(torch.int16 if name == "bfloat16" else torch.uint8).numpy().view(getattr(ml_dtypes, name))


def numpy_weight(keywords):
    return Quantized(**{name: as_numpy(v) if torch.is_tensor(v) else v for name, v in keywords.items()})


def values(weight):
    return weight.dequantize() if isinstance(weight, Quantized) else weight
