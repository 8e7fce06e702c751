"""vLLM's entry point. It lies outside the package, so that without the switch nothing of ffnkit is even imported."""

import logging
import os


def register() -> None:
    switch = os.environ.get("FFNKIT_VLLM", "")
    if switch in ("", "0"):
        return
    try:
        if switch != "1":
            raise ValueError(f"FFNKIT_VLLM: expected 0 or 1, got {switch!r}")
        from ffnkit._vllm.hook import attach

        attach()
    except Exception as error:  # which would otherwise end vLLM's start-up
        logging.getLogger("vllm.ffnkit").warning("ffnkit takes nothing: %r", error)
