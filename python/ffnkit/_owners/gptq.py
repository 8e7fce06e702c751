"""GPTQ and AWQ, as GPTQModel reads them."""

from collections.abc import Collection

from torch import Tensor

from ffnkit._owners.reader import Config, Layer, Reader, expect
from ffnkit._packed import ceil_div
from ffnkit._quantized import Quantized

_EIGHTS = {"gptq": 0x77777777, "gptq_v2": 0x88888888 - 2**32}  # a word of zero points that are all 8


def _check_bits(values: int, words: int) -> None:
    """A config may vary the bits by layer, so only the shape can be trusted."""
    if words * 8 != values:
        raise ValueError(f"qweight: expected 4 bits for each weight, got {32 * words / values:g}")


class _Grouped(Reader):
    marks = ("qweight",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # The settings of the layers that have their own.
        self.exceptions = [own for name in ("dynamic", "extra_config") for own in (config.get(name) or {}).values()]
        if not self.exceptions:
            expect("bits", config.get("bits", config.get("w_bit")), 4)
        for option in ("rotation", "adapter", "is_marlin_format"):
            expect(option, config.get(option) or None, None)

    def copies(self, parts: Collection[str]) -> bool:
        return True

    def _block(self, layer: Layer) -> tuple[int, int] | None:
        """A config may vary the group size by layer, and the scales then show which of its sizes this one has.

        They cannot show more, since the last group may be short. None leaves it to the layer's `g_idx`.
        """
        columns, groups = layer.shape[-1], len(layer["scales"])
        usual = self.config.get("group_size", self.config.get("q_group_size")) or -1
        named = {usual, *(own.get("group_size") or usual for own in self.exceptions if isinstance(own, dict))}
        sizes = {size if 0 < size < columns else columns for size in named}
        fitting = sorted(size for size in sizes if len(sizes) == 1 or ceil_div(columns, size) == groups)
        if len(fitting) == 1:
            return 1, fitting[0]
        if "g_idx" in layer.tensors:
            return None
        raise ValueError(
            f"group_size: expected one of {sorted(sizes)} to give {groups} groups, got {fitting or 'none'}"
        )


class Gptq(_Grouped):
    parts = ("scales", "qzeros", "g_idx")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.label = config.get("checkpoint_format") or config.get("format") or "gptq"
        expect("checkpoint_format", self.label, *_EIGHTS)

    def _version(self, zeros: Tensor) -> str:
        """Some files carry the wrong label. Symmetric zero points are 8, which shows how they are stored."""
        if self.config.get("sym", True):
            for version, word in _EIGHTS.items():
                if (zeros == word).all():
                    return version
        return self.label

    def _read(self, layer: Layer) -> Quantized:
        data, zeros = layer["qweight"], layer["qzeros"]
        _check_bits(layer.shape[-1], data.shape[0] * data.itemsize // 4)
        order = layer["g_idx"] if self.config.get("desc_act") else layer.tensors.get("g_idx")
        version = self._version(zeros)
        return Quantized(version, data, layer["scales"], zeros=zeros, order=order, block=self._block(layer))


class Awq(_Grouped):
    parts = ("scales", "qzeros")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name in ("version", "format", "checkpoint_format"):
            expect(name, str(config.get(name) or "gemm").lower(), "gemm")
        if config.get("backend") == "llm-awq":
            raise ValueError("backend: llm-awq has a layout of its own, which ffnkit does not read")

    def _read(self, layer: Layer) -> Quantized:
        data = layer["qweight"]
        _check_bits(layer.shape[-2], data.shape[-1] * data.itemsize // 4)
        return Quantized("awq", data, layer["scales"], zeros=layer["qzeros"], block=self._block(layer))


def auto_round(config: Config) -> Reader:
    """AutoRound's own export, where that is one of the two above under another name."""
    layouts = {"auto_round": "gptq_v2", "auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "gemm"}
    expect("packing_format", config.get("packing_format"), *layouts)
    expect("data_type", config.get("data_type", "int"), "int", "int_sym")
    for name, value in config.items():
        if "rotation" in name or "hadamard" in name:
            expect(name, value or None, None)
    layout = layouts[config["packing_format"]]
    return (Awq if layout == "gemm" else Gptq)({**config, "checkpoint_format": layout})
