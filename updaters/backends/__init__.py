"""The back ends, which run what `step` describes, and the devices that choose among them."""

import os

from updaters.errors import ConfigError, brief, suggest

_VARIABLE, _CHOICES = "UPDATERS_BACKEND", ("auto", "reference", "cpu", "triton")


def chosen() -> str:
    choice = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if choice not in _CHOICES:
        raise ConfigError(
            f"{_VARIABLE}: {brief(choice)} is no back end. {suggest(choice, _CHOICES)}"
        )
    return choice


def compiles() -> bool:
    """Whether a new engine on the host is a compiled one, or the reference."""
    choice = chosen()
    # With that setting numba is asked to run plain Python, which only the reference is.
    return choice == "cpu" or (
        choice != "reference" and os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")
    )
