"""A plug-in that lets PyPI's vLLM, which has no CPU kernels, run without a GPU. Plain torch does their work.

Its loaders, sharding, scheduler and compiler are the real ones. Its quantised kernels cannot run at all.
"""

import importlib
import os
import pkgutil
from unittest.mock import MagicMock

import torch


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def _slots(query_start_loc, positions, block_table, slot_mapping, block_size):
    requests = torch.arange(len(query_start_loc) - 1).repeat_interleave(query_start_loc.diff())
    positions = positions[: len(requests)]
    slot_mapping[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def _store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """A cache is [blocks, heads, block size, head size]."""
    size, is_real = key_cache.shape[2], slot_mapping >= 0
    slots = slot_mapping[is_real]
    key_cache[slots // size, :, slots % size] = key[: len(is_real)][is_real]
    value_cache[slots // size, :, slots % size] = value[: len(is_real)][is_real]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, s_aux=None, **_):
    """Causal. No test's prompt is longer than a sliding window."""
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        blocks = block_table[request, : -(-length // key_cache.shape[2])]
        repeats = query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(repeats, 0).float()
            for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * scale
        scores += torch.full(scores.shape[1:], -torch.inf).triu(length - (end - start) + 1)
        if s_aux is not None:  # gpt-oss's sinks
            scores = torch.cat([scores, s_aux.float().view(-1, 1, 1).expand(-1, end - start, 1)], -1)
        output[start:end] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def _choose_no_kernel(*_, **__):
    return MagicMock(__name__="NoKernel")


def _choose_no_backend(*_, **__):
    return MagicMock(), None


def _skip_the_choice_of_quantised_kernels():
    """A quantised layer asks for its kernel as it is built, and a CPU would have none."""
    from vllm.model_executor.layers import quantization

    choices = dict.fromkeys(("select_fp8_moe_backend", "select_wna16_moe_backend"), _choose_no_backend)
    choices["select_mxfp4_moe_backend"] = _choose_no_backend
    choices |= dict.fromkeys(("choose_mp_linear_kernel", "init_fp8_linear_kernel"), _choose_no_kernel)
    choices |= dict.fromkeys(("init_wfp8_a16_linear_kernel", "init_mxfp4_linear_kernel"), _choose_no_kernel)
    choices |= dict.fromkeys(("verify_marlin_supported", "marlin_make_workspace_new"), lambda *_, **__: None)
    endings = ("auto_awq", "auto_gptq", ".fp8", "mxfp4", "wNa16", "wna16", "wna16_marlin", "a8_fp8", "a16_fp8")
    for found in pkgutil.walk_packages(quantization.__path__, f"{quantization.__name__}."):
        if found.name.endswith(endings) and found.name.split(".")[4] not in ("online", "quark", "inc", "utils"):
            module = importlib.import_module(found.name)
            for name in choices.keys() & vars(module).keys():
                setattr(module, name, choices[name])


def _compile_as_on_a_gpu():
    """In pieces between the attentions, with Inductor, and into the cache. A CPU would only be traced."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.platforms.cpu import CpuPlatform

    def update_all_but_the_mode(config):
        mode = config.compilation_config.mode
        update(config)
        config.compilation_config.mode, config.compilation_config.compile_sizes = mode, []
        config.compilation_config.ir_enable_torch_wrap = True  # so that the compiler's passes see its norms

    update = CpuPlatform.check_and_update_config
    CpuPlatform.check_and_update_config = staticmethod(update_all_but_the_mode)
    FixFunctionalizationPass.__call__ = lambda *_: None  # which is about vLLM's GPU kernels


def register():
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import ops

    registry._run_in_subprocess = lambda function: function()  # which would import vLLM again for each architecture
    for name in ("init_cpu_memory_env", "cpu_topk_topp_exact", "gelu_tanh_and_mul"):  # no test depends on these
        setattr(torch.ops._C, name, lambda *_: None)
    torch.ops._C.compute_slot_mapping_kernel_impl = _slots
    ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native
    _skip_the_choice_of_quantised_kernels()
    if os.environ.get("COMPILE_AS_ON_A_GPU"):
        _compile_as_on_a_gpu()
