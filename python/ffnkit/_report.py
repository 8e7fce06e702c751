"""What patch did, and what has become of the calls since."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class PatchReport:
    """Module names, each with what now runs it or why it was left alone. Print it for a summary.

    `calls` and `fallbacks` go on counting for as long as the model is patched.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    # For each replaced module, how often each reason sent a call to its original forward. None counts the others.
    _outcomes: dict[str, Counter[str | None]] = field(default_factory=dict, init=False, compare=False)
    _in_training: bool = field(default=False, init=False, compare=False)

    @property
    def calls(self) -> dict[str, int]:
        """For each replaced module, the calls that ran on ffnkit."""
        return {name: outcomes[None] for name, outcomes in self._outcomes.items()}

    @property
    def fallbacks(self) -> dict[str, dict[str, int]]:
        """For each replaced module that has had to run its original forward, the reasons and how often each held."""
        reasons = {
            name: {reason: count for reason, count in outcomes.copy().items() if reason}
            for name, outcomes in self._outcomes.items()
        }
        return {name: counts for name, counts in reasons.items() if counts}

    def _lines_on_calls(self) -> list[str]:
        fallbacks = [(name, *item) for name, counts in self.fallbacks.items() for item in counts.items()]
        calls, fallen = sum(self.calls.values()), sum(count for _, _, count in fallbacks)
        if not calls and not fallen:
            return ["layers in training mode run their original forward: call eval()"] if self._in_training else []
        counts: Counter[tuple[str, str]] = Counter()
        for name, reason, count in fallbacks:
            counts[name_pattern(name), reason] += count
        lines = [f"{calls} calls ran on ffnkit, and {fallen} fell back to the original forward"]
        return lines + [
            f"  {count} in {pattern or 'the model'}: {reason}" for (pattern, reason), count in counts.items()
        ]

    def __str__(self) -> str:
        if not self.replaced and not self.skipped:
            return "ffnkit replaced nothing: the model has no feed-forward layer that it recognises"
        lines = [f"ffnkit replaced {len(self.replaced)} of {len(self.replaced) + len(self.skipped)} layers"]
        for verdict, entries in (("replaced", self.replaced), ("left alone", self.skipped)):
            alike: dict[tuple[str, str], list[str]] = {}
            for name, text in entries.items():
                alike.setdefault((name_pattern(name), text), []).append(name)
            for (pattern, text), names in alike.items():
                subject = f"{len(names)} × {pattern}" if len(names) > 1 else names[0] or "the model"
                lines.append(f"  {verdict} {subject}: {text}")
        return "\n".join(lines + self._lines_on_calls())

    def __repr__(self) -> str:
        return str(self)


def name_pattern(name: str) -> str:
    """With a star for each index."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
