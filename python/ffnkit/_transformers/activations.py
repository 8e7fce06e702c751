"""transformers' activations that spell out a formula, and so are known by name and not by tracing."""

from ffnkit._models.symbols import FUNCTIONS, applying

_FORMULAS = {
    "AccurateGELUActivation.forward": "gelu_tanh",
    "FastGELUActivation.forward": "gelu_tanh",
    "GELUActivation._gelu_python": "gelu",
    "GELUTanh._gelu_tanh_python": "gelu_tanh",
    "NewGELUActivation.forward": "gelu_tanh",
}
FUNCTIONS.update({f"transformers.activations.{name}": applying("activate", kind) for name, kind in _FORMULAS.items()})
