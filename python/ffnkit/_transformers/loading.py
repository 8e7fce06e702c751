"""Loads a checkpoint of any kind through from_pretrained, with ffnkit's quantiser in place of the owner's."""

import copy
import importlib.util
import os
import re
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from ffnkit._transformers.checkpoint import Checkpoint
from ffnkit._transformers.quantizer import Settings, Source

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_FOR_PACKED_LAYERS = ("device_mesh", "distributed_config", "offload_buffers", "tp_plan", "tp_size", "use_kernels")
_PART_OF_A_QUANTISED_LAYER = re.compile(
    r"(weight|proj)_(global_)?scale|^scales?$|zero_point|qweight|qzeros|weight_packed|absmax|_blocks$|^SCB$"
)
_LAYER_OF_AN_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")  # which is no module, since a model stacks its experts

Keywords = dict[str, Any]
Findings = dict[str, Any]  # transformers' account of the keys that were missing or unexpected
Loaded = tuple[Any, Findings]


def _for_the_hub(keywords: Keywords) -> Keywords:
    return {name: keywords[name] for name in _HUB_KEYWORDS if name in keywords}


def _model_class(config: Any, is_trusted: bool | None) -> Any:
    has_own_code = is_trusted and getattr(config, "auto_map", None)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named and not has_own_code:
        return named
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _check_findings(model: Any, findings: Findings) -> None:
    unused = sorted(findings["unexpected_keys"])
    if missing := sorted(findings["missing_keys"]):
        instead = f"; it has {unused[0]}, which the model does not" if unused else ""
        raise ValueError(f"{len(missing)} weights are missing and would be random, such as {missing[0]}{instead}")
    modules = dict(model.named_modules())
    for key in unused:
        path, _, name = key.rpartition(".")
        if _LAYER_OF_AN_EXPERT.sub("", path) in modules and _PART_OF_A_QUANTISED_LAYER.search(name):
            raise ValueError(f"{key}: it belongs to a way of quantising that the config or ffnkit does not know")


def _from_source(cls: Any, name: str | None, config: Any, source: Source, decode: bool, keywords: Keywords) -> Loaded:
    for keyword in _NOT_FOR_PACKED_LAYERS:
        if keywords.get(keyword):
            raise ValueError(f"{keyword}: it is not supported for a quantised checkpoint")
    owners = getattr(config, "quantization_config", None)
    config.quantization_config = Settings(source, decode)
    model, findings = cls.from_pretrained(name, config=config, **(keywords | {"use_kernels": False}))
    model.config.quantization_config = owners  # a saved model names its owner's method
    if owners is None:
        del model.config.quantization_config
    return model, findings


def _dtype_for_gguf(given: Any) -> torch.dtype:
    if given == "auto":  # a GGUF file names none
        return torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype: expected a torch dtype or its name, got {given!r}")
    return dtype


def _load_gguf(name: str, file: str, decode: bool, keywords: Keywords) -> Loaded:
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("a GGUF file needs the gguf package, which is not installed; run: pip install gguf")
    from ffnkit._transformers.gguf_file import GgufFile

    if "config" in keywords:
        raise ValueError("config: a GGUF file has its own")
    hub = _for_the_hub(keywords)
    if (split := re.fullmatch(r"(.+)-00001-of-(\d{5})\.gguf", file)) and not os.path.isdir(name):
        for part in range(2, int(split[2]) + 1):
            cached_file(name, f"{split[1]}-{part:05}-of-{split[2]}.gguf", **hub)
    dtype = _dtype_for_gguf(keywords["dtype"])
    source = GgufFile(cached_file(name, file, **hub), dtype)
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(source.config)]
    config, rest = copy.deepcopy(source.config), {"dtype": dtype, "state_dict": source.dense}
    for keyword in keywords.keys() - rest.keys():
        if hasattr(config, keyword):  # as in from_pretrained
            setattr(config, keyword, keywords[keyword])
        else:
            rest[keyword] = keywords[keyword]
    model, findings = _from_source(cls, None, config, source, decode, rest)
    model.name_or_path = model.config.name_or_path = name  # which an adapter records as its base
    source.finish(model)
    return model, findings


def _config_and_the_rest(name: str, keywords: Keywords) -> tuple[Any, Keywords]:
    """Keywords that are settings of the config go into it, as in from_pretrained."""
    rest = dict(keywords)
    given = rest.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), rest
    ours = {keyword: rest.pop(keyword) for keyword in ("dtype", "output_loading_info")}
    config, unused = transformers.AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **rest)
    kept = (*unused, *_HUB_KEYWORDS, "trust_remote_code", "attn_implementation", "experts_implementation")
    return config, {keyword: value for keyword, value in rest.items() if keyword in kept} | ours


def _load_folder(name: str, decode: bool, keywords: Keywords) -> Loaded:
    config, keywords = _config_and_the_rest(name, keywords)
    cls = _model_class(config, keywords.get("trust_remote_code"))
    if settings := quantization_config(config):
        return _from_source(cls, name, config, Checkpoint(settings, keywords.get("key_mapping")), decode, keywords)
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if cached_file(name, "hf_quant_config.json", **optional, **_for_the_hub(keywords)):
        raise ValueError("hf_quant_config.json: the checkpoint is ModelOpt's, which ffnkit does not load")
    model, findings = cls.from_pretrained(name, config=config, **keywords)
    return model, findings


def quantization_config(config: Any) -> dict[str, Any] | None:
    for part in (config, config.get_text_config(decoder=True)):
        if settings := getattr(part, "quantization_config", None):
            return settings if isinstance(settings, dict) else dict(settings.to_dict())
    return None


def load_model(name_or_path: str | os.PathLike[str], keywords: Keywords, decode: bool = False) -> Loaded:
    """Not yet patched. With `decode`, quantised weights are expanded, and the model is a stock one."""
    if keywords.get("quantization_config") is not None:
        raise ValueError("quantization_config: load takes the checkpoint's own; to quantise, use patch(quantize=...)")
    name, keywords = os.fspath(name_or_path), keywords | {"output_loading_info": True}
    older_name = keywords.pop("torch_dtype", None)
    keywords["dtype"] = keywords.get("dtype") or older_name or "auto"
    if file := keywords.pop("gguf_file", None):
        model, findings = _load_gguf(name, file, decode, keywords)
    elif name.endswith(".gguf") and not os.path.isdir(name):
        if not os.path.isfile(name):
            raise FileNotFoundError(f"{name}: there is no such file; for one on the Hub, pass its name as gguf_file=")
        model, findings = _load_gguf(os.path.dirname(name) or ".", os.path.basename(name), decode, keywords)
    else:
        model, findings = _load_folder(name, decode, keywords)
    _check_findings(model, findings)
    return model, findings
