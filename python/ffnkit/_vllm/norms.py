"""A pass for vLLM's compiler. An add and a norm between two calls of ffnkit become arguments of those calls.

That spares a launch, and lets the second call read its weights while the first one ends.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ffnkit import _native
from ffnkit._norm import Norm, encode_norm
from ffnkit._vllm.engine import check_parameters

_CALLS = ("ffnkit::linear", "ffnkit::mlp", "ffnkit::quantized_linear", "ffnkit::quantized_mlp")
_NORMALISED = 0  # of the results of vLLM's operator; the other is the sum


def _operator_of(node: fx.Node) -> str | None:
    operator: Any = node.target
    return operator.name() if isinstance(node.target, torch._ops.OpOverload) else None


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name, with the defaults."""
    operator: Any = node.target
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _set_arguments(node: fx.Node, **changes: Any) -> None:
    node.args, node.kwargs = tuple((_arguments(node) | changes).values()), {}
    # Inductor takes the operands' strides from here, and drops any argument that is missing.
    node.meta["eager_input_vals"] = fx.map_arg(node.args, lambda operand: operand.meta["val"]), {}


def _is_call_without(argument: str, node: fx.Node) -> bool:
    return _operator_of(node) in _CALLS and _arguments(node)[argument] is None


def _can_add(residual: fx.Node, call: fx.Node) -> bool:
    if len(call.users) > 1 or residual is call or not _is_call_without("residual", call):
        return False
    addend, result = residual.meta["val"], call.meta["val"]
    same_shape = statically_known_true(sym_eq(addend.shape, result.shape))
    return same_shape and addend.dtype is result.dtype and statically_known_true(addend.stride(-1) == 1)


def _reader_of(normalised: fx.Node) -> fx.Node | None:
    """The call that can apply the norm, if nothing else wants its result."""
    (call, *others) = normalised.users
    if others or not _is_call_without("norm", call):
        return None
    readers = [name for name, value in _arguments(call).items() if value is normalised]
    return call if readers == ["x"] else None


def _fold(norm: fx.Node) -> None:
    given = _arguments(norm)
    results = {user.args[1]: user for user in norm.users}
    if given["variance_size"] is not None or _NORMALISED not in results or len(results) < len(norm.users):
        return
    before, after = given["x"], _reader_of(results[_NORMALISED])
    if after is None or not _can_add(given["x_residual"], before):
        return

    norm.prepend(before)  # the residual may have been made after it
    _set_arguments(before, residual=given["x_residual"])
    settings, _, _ = encode_norm(Norm(None, eps=given["epsilon"]))
    _set_arguments(after, norm=list(settings), norm_weight=given["weight"])
    for result in results.values():
        result.replace_all_uses_with(before)
        norm.graph.erase_node(result)
    norm.graph.erase_node(norm)


def fold_norms(graph: fx.Graph) -> None:
    stable_topological_sort(graph)  # vLLM's own fusions may leave it unsorted
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if _operator_of(node) == "vllm_ir::fused_add_rms_norm":
            _fold(node)


@functools.cache
def add_pass() -> None:
    """A model's compiler has copied its settings before the model is loaded, so this cannot be one of them."""
    from vllm.compilation.passes.inductor_pass import CallableInductorPass
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.ir.ops import fused_add_rms_norm

    native = fused_add_rms_norm.impls["native"].impl_fn
    check_parameters(native, "x", "x_residual", "weight", "epsilon", "variance_size")
    configure = PostGradPassManager.configure
    check_parameters(configure, "self", "config")
    folding = CallableInductorPass(fold_norms, uuid=f"ffnkit {_native.version}")

    @functools.wraps(configure)
    def configure_and_add(manager: Any, config: Any) -> None:
        configure(manager, config)
        manager.add(folding)

    PostGradPassManager.configure = configure_and_add
