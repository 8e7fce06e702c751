"""ffnkit as one of transformers' quantisers. A source gives it the packed weights, and says how they are saved."""

from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ffnkit._transformers.placing import Placer

METHOD = "ffnkit"


class Source:
    """Where a model's packed weights came from. By itself it stands for a model that cannot be saved."""

    def __init__(self, why_unsaved: str = "") -> None:
        self.why_unsaved = why_unsaved

    def __deepcopy__(self, memo: object) -> Self:
        """It is part of a config, of which transformers makes copies."""
        return self

    def place(self, placer: Placer, files: list[str]) -> None:
        raise NotImplementedError

    def state_to_save(self, model: Any) -> dict[str, Tensor]:
        raise ValueError(f"save_pretrained: {self.why_unsaved}")


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):  # type: ignore[misc]
    """A model's `quantization_config` while it is being loaded."""

    def __init__(self, source: Source, decode: bool = False) -> None:
        self.quant_method, self.source, self.decode = METHOD, source, decode

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}

    def get(self, name: str, default: Any = None) -> Any:
        """from_pretrained reads a config's settings as a dictionary."""
        return getattr(self, name, default)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def __init__(self, settings: Settings, **_: Any) -> None:
        super().__init__(settings, pre_quantized=False)  # all that transformers loads is ordinary, and may be cast

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        self._placer = Placer(model, self.quantization_config.decode)
        with torch.device("cpu"):  # the model is being made on the meta device
            self.quantization_config.source.place(self._placer, checkpoint_files or [])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._placer.finish()
        del self._placer
        model.is_quantized = False  # or transformers would refuse half(), and to train the other parameters
        refuse_to_save(model, "save the whole model, since the quantization_config names its layers")

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True  # a refusal needs the model, and names its cause

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[Any, dict[str, str]]:
        saves_only_an_adapter = getattr(model, "_hf_peft_config_loaded", False)
        return None if saves_only_an_adapter else self.quantization_config.source.state_to_save(model), {}


def refuse_to_save(model: torch.nn.Module, reason: str) -> None:
    """For the model and the models inside it, unless ffnkit has loaded them."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and not isinstance(getattr(part, "hf_quantizer", None), Quantizer):
            part.hf_quantizer = Quantizer(Settings(Source(reason)))
