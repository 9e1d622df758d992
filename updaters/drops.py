"""What a conversion cannot carry. It is refused, unless the caller's `drop=` names it."""

from collections.abc import Collection
from typing import TypeAlias

from updaters.errors import ConfigError, brief, bullets, joined, suggest

Drop: TypeAlias = Collection[str]

PARTS = (
    # Parts of a config.
    "accumulate", "clip", "constraints", "ema", "epsilon_mode", "frozen", "master_weights",
    "on_nonfinite", "plateau", "schedule", "skip_spikes",
    # Parts of a run's state.
    "fields", "precision", "set_learning_rate", "step_counts",
    # Features of another library.
    "chain", "hyperparameters", "line_search", "scheduler", "sparse_momentum", "step_function",
)  # fmt: skip


class Drops:
    """Collects what a conversion would lose, and refuses whatever the caller has not accepted."""

    def __init__(self, drop: Drop) -> None:
        if not isinstance(drop, Collection):
            raise ConfigError(f'drop: expected a list such as ["ema"], got {brief(drop)}.')
        self._accepted = [drop] if isinstance(drop, str) else list(drop)
        for part in self._accepted:
            if part not in PARTS:
                raise ConfigError(f"drop: there is no part {brief(part)}. {suggest(part, PARTS)}")
        self._found: dict[str, dict[str, None]] = {}

    def add(self, part: str, what: str) -> None:
        assert part in PARTS
        self._found.setdefault(part, {})[what] = None

    def refusal(self, action: str) -> str | None:
        if not (refused := {x: y for x, y in self._found.items() if x not in self._accepted}):
            return None
        lines = [f"{part}: {joined(details)}" for part, details in refused.items()]
        flags = " ".join(f"--drop {part}" for part in self._found)
        return (
            f"{action} would lose:{bullets(lines)}\n"
            f"To accept that, pass drop={list(self._found)} (in the command, {flags})."
        )

    def check(self, action: str) -> None:
        if refusal := self.refusal(action):
            raise ConfigError(refusal)
