"""The one line of the log."""

from collections import Counter

from ffnkit._report import name_pattern
from ffnkit._vllm.weights import PackedWeight


def _described(kind: str, weights: list[PackedWeight]) -> str:
    formats = " and ".join(sorted({weight.value.format for weight in weights}))
    return f"{kind} in {formats}" if formats else kind


def _counted(counts: Counter[str]) -> str:
    return "; ".join(f"{count} × {text}" for text, count in counts.items()) or "nothing"


class Summary:
    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.taken: dict[str, tuple[str, list[PackedWeight]]] = {}  # by path, what it is and what it has
        self.left: dict[str, str] = {}  # by path, the reason

    def __str__(self) -> str:
        taken = Counter(_described(*layer) for layer in self.taken.values())
        left = Counter(f"{name_pattern(path)} ({' '.join(reason.split())})" for path, reason in self.left.items())
        return f"ffnkit runs, of {self.model_name}: {_counted(taken)}. Left to vLLM: {_counted(left)}."
