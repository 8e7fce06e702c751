"""What a traced forward gets in place of things that may differ on another call."""

from typing import NoReturn


class NotEquivalent(Exception):
    """Says why, in words for the report."""


class StandIn:
    """Whatever is asked of it could have another answer on another call."""

    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> NoReturn:
        raise NotEquivalent("branches on something that is not a setting")

    def __eq__(self, other: object) -> bool:
        return bool(self)
