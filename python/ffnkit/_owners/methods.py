"""The table from a config's `quant_method` to its reader."""

from collections.abc import Callable

from ffnkit._owners.bitsandbytes import Bitsandbytes
from ffnkit._owners.compressed_tensors import CompressedTensors
from ffnkit._owners.floats import Fp8, Mxfp4
from ffnkit._owners.gptq import Awq, Gptq, auto_round
from ffnkit._owners.reader import Config, Reader, expect

_READERS: dict[str, Callable[[Config], Reader]] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": auto_round,
    "fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4,
    "bitsandbytes": Bitsandbytes,
}


def reader_for(config: Config) -> Reader:
    method = config.get("quant_method", "bitsandbytes" if "load_in_4bit" in config else None)  # once it had no name
    expect("quant_method", method, *_READERS)
    return _READERS[str(method)](config)
