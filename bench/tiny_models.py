"""Builds a tiny random model of any architecture in transformers, and inputs for it."""

import inspect
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

CAUSAL = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
ARCHITECTURES = tuple(dict.fromkeys([*CAUSAL, *MODEL_MAPPING_NAMES]))
MOST_PARAMETERS = 60_000_000
MOST_PIXELS = 640  # along one side
VOCABULARY, TOKENS = 128, 16

# The first pattern that matches a setting's whole name gives the most that it may be.
_WIDTHS = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(moe|shared|expert|shared_expert|moe_shared_expert)_(intermediate|ffn_hidden|ffn)_(size|dim)": 24,
    r"(.*_)?(intermediate_(size|size_mlp|dim)|ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|[dn]_inner|mlp_dim)": 96,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|dim|embedding_dim|embedding_size|word_embed_proj_dim|lru_width": 64,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts|n_group|num_expert_group|zero_expert_num": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
}
_HEADS = {
    r"(num|n)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads|num_(en|de)coder_attention_heads": 2,
    r"(kv|q)_lora_rank": 16,
}
_MAMBA = {r"mamba_(n|num)_heads": 4, r"mamba_(d_head|head_dim)": 32, r"mamba_d_ssm": 128, r"(mamba_)?n_groups": 1}
_MAMBA |= {r"(mamba_)?(d_state|state_size|chunk_size)|ssm_state_size": 16}
_DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks)|(en|de)coder_layers|depth"
_ALL_BUT_HEAD_WIDTHS = _WIDTHS | _HEADS | _MAMBA
_ALL = _ALL_BUT_HEAD_WIDTHS | {r"head_dim|d_kv|d_head|dim_head|kv_channels|rotary_dim": 32}
# Not every architecture allows every change. These are tried in turn: the rules, and the most layers.
_ATTEMPTS = [(_ALL, 2), (_ALL_BUT_HEAD_WIDTHS, 2), (_ALL, 6), (_ALL, None), (_WIDTHS, 2), (_WIDTHS, None), ({}, 1)]
# For settings that the default config leaves open.
_MISSING = {
    "head_dim": 32,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
}


def _limit_for(name: object, rules: dict[str, int]) -> int | None:
    return next((limit for pattern, limit in rules.items() if re.fullmatch(pattern, str(name))), None)


def _shrink(settings: dict[str, Any], rules: dict[str, int], depth: int | None) -> dict[str, Any]:
    layers = next((value for name, value in settings.items() if re.fullmatch(_DEPTH, str(name))), None)
    result = {}
    for name, value in settings.items():
        limit = depth if re.fullmatch(_DEPTH, str(name)) else _limit_for(name, rules)
        if name == "per_layer_config" and value and depth:
            value = {layer: own for layer, own in value.items() if int(layer) < depth}
        if str(name).endswith("_layers") and isinstance(value, list) and depth and len(value) != layers:
            value = [layer for layer in value if layer < depth]
        if isinstance(value, (list, tuple)) and depth and len(value) == layers and layers > depth:
            kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]  # one of each, if they fit
            value = [*kinds, *value][:depth]

        if isinstance(value, dict):
            value = _shrink(value, rules, depth)
        elif value is None and rules:
            value = _MISSING.get(name)
        elif type(value) is int and limit is not None:
            value = min(value, limit)
        elif isinstance(value, list) and limit is not None:
            value = [min(each, limit) for each in value]
        elif type(value) is int and rules and re.fullmatch(r".*token_(id|index)", str(name)):
            value = min(value, VOCABULARY - 1)
        result[name] = value
    return result


def _inputs(model: Any) -> dict[str, torch.Tensor]:
    config, taken = model.config, inspect.signature(model.forward).parameters
    inputs = {}
    if "input_ids" in taken:
        inputs["input_ids"] = torch.randint(3, VOCABULARY // 2, (2, TOKENS))
    if model.main_input_name == "pixel_values" or ("pixel_values" in taken and type(model).__name__.endswith("Model")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        shape = (size, size) if type(size) is int else size
        if "image_token_id" not in dir(config) and "image_token_index" not in dir(config):
            if max(shape) > MOST_PIXELS:
                raise ValueError("its images are too large")
            inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *shape)
    if model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, 4000)
    if model.main_input_name == "input_features":
        inputs["input_features"] = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY // 2, (2, TOKENS))
    return inputs | ({"use_cache": False} if "use_cache" in taken else {})


@torch.no_grad()
def _randomize(model: nn.Module) -> None:
    """The usual initial values would hide a dropped bias or gain, and leave every activation near zero."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_parameter = isinstance(tensor, nn.Parameter)
        if tensor.is_floating_point() and tensor.ndim in (2, 3) and is_parameter:
            tensor.normal_(std=min(tensor.shape[-2:]) ** -0.5 if min(tensor.shape[-2:]) > 32 else 0.1)
        elif tensor.is_floating_point() and (name.endswith("bias") or (is_parameter and name.endswith("weight"))):
            tensor.add_(0.1 * torch.randn_like(tensor))


def first_output(model: nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
    torch.manual_seed(0)  # some models draw masks or noise
    with torch.no_grad():
        outputs = model(**inputs)
    values = outputs.values() if isinstance(outputs, dict) else outputs
    return next(value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point())


def _attempt(name: str, rules: dict[str, int], depth: int | None, seed: int) -> tuple[nn.Module, dict[str, Any]]:
    usual = transformers.AutoConfig.for_model(name)
    settings = _shrink(usual.to_dict(), rules, depth)
    if name in CAUSAL and "is_decoder" in settings:
        settings["is_decoder"] = True
    config = type(usual).from_dict(settings)
    auto = transformers.AutoModelForCausalLM if name in CAUSAL else transformers.AutoModel
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in auto.from_config(config).parameters()) > MOST_PARAMETERS:
            raise ValueError("it is still too large")
    torch.manual_seed(seed)
    model = auto.from_config(config).float().eval()
    _randomize(model)
    inputs = _inputs(model)
    if not first_output(model, inputs).isfinite().all():
        raise ValueError("its own output is not finite")
    return model, inputs


def build(name: str, seed: int = 0) -> tuple[nn.Module, dict[str, Any]]:
    """A model that runs in float32, and its inputs. Raises ValueError if none of the usual ways to shrink it works."""
    errors = []
    for rules, depth in _ATTEMPTS:
        try:
            return _attempt(name, rules, depth, seed)
        except Exception as error:  # each model's code raises its own kinds
            errors.append(f"{type(error).__name__}: {error}".strip().partition("\n")[0][:100])
    raise ValueError(errors[0])
