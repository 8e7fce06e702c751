"""A transformers config from a GGUF file's fields, for the architectures whose conversion ffnkit can undo.

transformers has such a table too, but drops fields that change the results, such as the scaling of positions.
"""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from ffnkit._owners.reader import expect

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
_REQUIRED = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OF_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# The 27B Gemmas scale attention by the width over the heads. No field says so, and llama.cpp too goes by their depth.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


class _Fields(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise ValueError(f"expected a field {name}, got none")


def _rope(fields: _Fields, head_dim: int) -> dict[str, Any]:
    expect("rope.dimension_count", fields.get("rope.dimension_count", head_dim), head_dim)
    factor = fields.get("rope.scaling.factor") or fields.get("rope.scale_linear") or 1.0
    kind = fields.get("rope.scaling.type", "linear")
    expect("rope.scaling.type", kind, "none", "linear")
    scaling = (
        {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else {"rope_type": "default"}
    )
    return scaling | {"rope_theta": fields.get("rope.freq_base", 10000.0)}


def _of_gemma(architecture: str, fields: _Fields, settings: dict[str, Any]) -> dict[str, Any]:
    is_27b = settings["num_hidden_layers"] == _LAYERS_OF_27B[architecture]
    width = settings["hidden_size"] // settings["num_attention_heads"]
    period, attention_cap, final_cap = (2, 50.0, 30.0) if architecture == "gemma2" else (6, None, None)
    own = {
        "query_pre_attn_scalar": width if is_27b else settings["head_dim"],
        "sliding_window": fields["attention.sliding_window"],
        "attn_logit_softcapping": fields.get("attn_logit_softcapping", attention_cap) or None,
        "final_logit_softcapping": fields.get("final_logit_softcapping", final_cap) or None,
    }
    expect("attention.sliding_window_pattern", fields.get("attention.sliding_window_pattern", period), period)
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": fields.get("rope.freq_base_swa", 10000.0)}
        own["rope_parameters"] = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
    return own


def config_for(all_fields: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Any:
    architecture = all_fields.get("general.architecture", "")
    expect("general.architecture", architecture, *_MODEL_TYPES)
    fields = _Fields({name.removeprefix(f"{architecture}."): value for name, value in all_fields.items()})
    if "token_embd.weight" not in shapes:
        raise ValueError("expected a tensor token_embd.weight, got none")

    settings = {ours: fields[theirs] for theirs, ours in _REQUIRED.items()}
    head_dim = fields.get("attention.key_length") or settings["hidden_size"] // settings["num_attention_heads"]
    settings |= {
        "head_dim": head_dim,
        "num_key_value_heads": fields.get("attention.head_count_kv", settings["num_attention_heads"]),
        "rope_parameters": _rope(fields, head_dim),
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "bos_token_id": fields.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": fields.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": fields.get("tokenizer.ggml.padding_token_id"),
    }
    if architecture == "qwen3moe":
        settings |= {ours: fields[theirs] for theirs, ours in _OF_EXPERTS.items()} | {"norm_topk_prob": True}
    else:
        expect("expert_count", fields.get("expert_count", 0), 0)
    if architecture in _LAYERS_OF_27B:
        settings |= _of_gemma(architecture, fields, settings)
    if architecture == "llama":
        settings |= {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    return AutoConfig.for_model(_MODEL_TYPES[architecture], **settings)
